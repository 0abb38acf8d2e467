"""Which convolutions run with channels last, and by what method. Constant filters are packed for it here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from sot_kernels.autodiff.reverse import substitute
from sot_kernels.autodiff.saving import Split
from sot_kernels.ir.constants import constants_in, data
from sot_kernels.ir.filters import Algorithm
from sot_kernels.ir.primitives import VIEWS, Slide
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Size, dense_strides, dims_in, estimate, volume
from sot_kernels.ir.sliding import pad, windows
from sot_kernels.ir.values import Value, concat, make, param, reshape, transpose
from sot_kernels.ir.values import cast as as_dtype
from sot_kernels.loops.layouts import layout_of
from sot_kernels.schedule import conv_costs
from sot_kernels.schedule.conv_costs import Problem
from sot_kernels.schedule.winograd_guard import suits_winograd
from sot_kernels.schedule.winograd_transforms import transforms
from sot_kernels.target import Target
from sot_kernels.transforms.layouts import Layouts, channels_last
from sot_kernels.transforms.respelling import separate_pools


def choose_layouts(program: Program, target: Target, is_forced: bool = False) -> Program:
    """The program stays as it is, unless its convolutions gain more than the transpositions around them cost."""
    if not is_forced and all(value.op != "conv" for value in program.body):
        return program
    separated = separate_pools(program)
    chooser = _Chooser(separated, target)
    rewritten = Layouts(chooser.convert).rewrite(separated)
    copied = sum(estimate(value.size) for value in rewritten.body if value.op == "contiguous")
    pays = chooser.gain > copied * conv_costs.TRANSPOSING / conv_costs.lanes(target)
    return rewritten if pays or is_forced else program


def choose_saved_layouts(parts: Split, target: Target) -> tuple[Split, bool]:
    """Chooses for the forward pass, which then saves images as they lie. Says whether any has its channels last."""
    if all(value.op != "conv" for value in parts.forward.body):
        return parts, False
    own, forward = len(parts.forward.outputs) - len(parts.saved), parts.forward
    if choose_layouts(bare := replace(forward, outputs=forward.outputs[:own]), target) is bare:
        return parts, False
    forward = choose_layouts(forward, target, is_forced=True)
    outputs, saved, views = list(forward.outputs), list(parts.saved), {}
    for position, old in enumerate(parts.saved):
        if (copy := outputs[own + position]).op == "contiguous":
            outputs[own + position] = source = copy.operands[0].operands[0]
            saved[position] = param(*source.type)
            views[old] = transpose(saved[position], *copy.operands[0].attrs)
    results = iter(substitute([value for values in parts.backwards for value in values], views))
    backwards = [[next(results) for _ in values] for values in parts.backwards]
    return Split(replace(forward, outputs=outputs), backwards, saved), bool(views)


class _Chooser:
    def __init__(self, program: Program, target: Target) -> None:
        self.target, self.constants, self.layers = target, constants_in(program), _products_after(program)
        self.gain, self.most_layers = 0.0, max(self.layers.values(), default=0)

    def convert(self, layouts: Layouts, conv: Value, image: Value, filters: Value) -> Value | None:
        (slides, groups), target = conv.attrs, self.target
        if conv.dtype != "float32" or dims_in(filters.shape) or filters.shape[0] == 1:
            return None
        shape = cast(tuple[int, ...], filters.shape)
        if math.prod(shape[2:]) > conv_costs.MOST_TAPS:
            return None
        problem = Problem(conv.shape[0], image.shape[2:], slides, shape, groups, conv.operands[1] in self.constants)
        if conv_costs.is_magnified(problem, self.layers[conv], self.most_layers):
            return None
        method, cost = conv_costs.best_method(target, problem, self.layers[conv])
        matrix = _packed_matrix(filters)
        as_product = conv_costs.product_cost(target, problem, None if matrix is None else matrix.attrs[0])
        is_product = as_product is not None and as_product < cost
        cost = min(cost, as_product or cost)
        scale = estimate(conv.size) / (problem.pixels * shape[0])
        gain = (conv_costs.channels_first_cost(target, problem) - cost) * scale
        turning = estimate(image.size) * conv_costs.TRANSPOSING / conv_costs.lanes(target)
        if gain + (turning if layouts.is_channels_last(image) else -turning) <= 0:
            return None
        self.gain += gain + turning * (conv.operands[0].op == "transpose")
        image = layouts.ordered(image, channels_last(len(shape)))
        if not is_product:
            return _convolved(image, filters, slides, method)
        return _patches(image, slides) @ (transpose(reshape(filters, shape[:2]), (1, 0)) if matrix is None else matrix)


def _products_after(program: Program) -> Counter[Value]:
    """For each value, the longest chain of products that depends on it."""
    layers: Counter[Value] = Counter()
    for value in reversed(program.body):
        for operand in value.operands:
            layers[operand] = max(layers[operand], layers[value] + (value.op in ("conv", "matmul")))
    return layers


def _packed_matrix(filters: Value) -> Value | None:
    """The matrix of which the filters are a view, if it has a row for each tap and channel, in that order."""
    root, (count, channels, *taps) = filters, filters.shape
    while root.op in VIEWS:
        root = root.operands[0]
    if root.op != "unpack" or root.shape != (volume(taps) * channels, count):
        return None
    layout, (*of_taps, of_channels, of_filters) = layout_of(filters, {root}), dense_strides((*taps, channels, count))
    if layout is None:
        return None
    axes = zip(filters.shape, layout.strides, (of_filters, of_channels, *of_taps), strict=True)
    return root if all(length == 1 or stride == wanted for length, stride, wanted in axes) else None


def _patches(image: Value, slides: Sequence[Slide]) -> Value:
    """The pixels of each window, as one longer pixel."""
    batch, *space, channels = image.shape
    if list(slides) == [Slide(1, extent) for extent in space]:
        return image
    padded = pad(image, [*map(_padding, slides, space), (0, 0)])
    inside = *(slide._replace(before=0) for slide in slides), Slide(channels, 1)
    patches = make("contiguous", [windows(padded, inside)])
    return reshape(patches, (batch, *(s.length for s in slides), volume(s.taps for s in slides) * channels))


def _padding(slide: Slide, extent: Size) -> tuple[Size, Size]:
    """If the remainder of a stride is not known, there is room for any window that touches the image."""
    overhang = slide.reach - slide.before - extent
    return slide.before, max(overhang, 0) if isinstance(overhang, int) else slide.dilation * (slide.taps - 1)


def _convolved(image: Value, filters: Value, slides: Sequence[Slide], method: Algorithm) -> Value:
    if method.side:
        stride = slides[0].stride
        guard = suits_winograd(image, filters, is_local=method.side == 2)
        return make("conv_last", [image, _prepared(filters, method, stride), guard], tuple(slides), method)
    if joined := _with_taps_as_channels(image, filters, slides, method):
        image, filters, slides = joined
        method = method._replace(shape=cast(tuple[int, ...], filters.shape))
    return make("conv_last", [image, _prepared(filters, method)], tuple(slides), method)


def _with_taps_as_channels(
    image: Value, filters: Value, slides: Sequence[Slide], method: Algorithm
) -> tuple[Value, Value, Sequence[Slide]] | None:
    """The taps in a row of a window lie side by side, so with few channels they are read as one longer pixel."""
    (*outer, last), (count, channels, *taps), width = slides, method.shape, image.shape[-2]
    overhang = last.reach - last.before - width
    if channels > conv_costs.FEW_CHANNELS or method.groups != 1 or taps[-1] == 1 or last.dilation != 1:
        return None
    if not isinstance(last.before, int) or last.before < 0:
        return None
    image = image.operands[0] if image.op == "contiguous" else image  # padding copies it anyway
    padded = pad(image, [(last.before, max(overhang, 0) if isinstance(overhang, int) else taps[-1]), (0, 0)])
    rows = reshape(padded, (*padded.shape[:-2], volume(padded.shape[-2:])))
    image = windows(rows, [Slide(taps[-1] * channels, last.length, last.stride * channels)])
    moved = transpose(filters, (0, len(taps) + 1, *range(1, len(taps) + 1)))
    return image, reshape(moved, (count, taps[-1] * channels, *taps[:-1], 1)), (*outer, Slide(1, last.length))


def _prepared(filters: Value, method: Algorithm, stride: int = 1) -> Value:
    if not method.is_packed:
        return filters
    groups, count, taps, channels, width = method.panels
    grouped = reshape(filters, (groups, method.shape[0] // groups, channels, taps))
    whole = pad(grouped, [(0, count * width - grouped.shape[1]), (0, 0), (0, 0)])
    parts = [transpose(reshape(whole, (groups, count, width, channels, taps)), (0, 1, 4, 3, 2))]
    if method.side:
        matrix = transforms(method.side, stride).filters
        planes = as_dtype(reshape(parts[0], (count, taps, channels * width)), "float64")
        parts.append(as_dtype(data(np.kron(matrix, matrix)) @ planes, "float32"))
    return concat([reshape(part, (part.size,)) for part in parts], 0)
