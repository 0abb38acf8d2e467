"""Which convolutions run with channels last, and by what method. Constant filters are packed for it here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np

from sot_kernels.ir.constants import constants_in, data
from sot_kernels.ir.filters import Algorithm
from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import dims_in, estimate, volume
from sot_kernels.ir.sliding import pad, windows
from sot_kernels.ir.values import Value, concat, make, reshape, transpose
from sot_kernels.ir.values import cast as as_dtype
from sot_kernels.schedule import conv_costs
from sot_kernels.schedule.conv_costs import Problem
from sot_kernels.schedule.winograd_guard import suits_winograd
from sot_kernels.schedule.winograd_transforms import transforms
from sot_kernels.target import Target
from sot_kernels.transforms.layouts import Layouts, channels_last
from sot_kernels.transforms.respelling import separate_pools


def choose_layouts(program: Program, target: Target) -> Program:
    """The program stays as it is, unless its convolutions gain more than the transpositions around them cost."""
    if all(value.op != "conv" for value in program.body):
        return program
    separated = separate_pools(program)
    chooser = _Chooser(separated, target)
    rewritten = Layouts(chooser.convert).rewrite(separated)
    copied = sum(estimate(value.size) for value in rewritten.body if value.op == "contiguous")
    return rewritten if chooser.gain > copied * conv_costs.TRANSPOSING / conv_costs.lanes(target) else program


class _Chooser:
    def __init__(self, program: Program, target: Target) -> None:
        self.target, self.constants, self.layers = target, constants_in(program), _products_after(program)
        self.gain = 0.0

    def convert(self, layouts: Layouts, conv: Value, image: Value, filters: Value) -> Value | None:
        (slides, groups), target = conv.attrs, self.target
        if conv.dtype != "float32" or dims_in(filters.shape) or filters.shape[0] == 1:
            return None
        shape = cast(tuple[int, ...], filters.shape)
        if math.prod(shape[2:]) > conv_costs.MOST_TAPS:
            return None
        problem = Problem(conv.shape[0], image.shape[2:], slides, shape, groups, conv.operands[1] in self.constants)
        method, cost = conv_costs.best_method(target, problem, self.layers[conv])
        scale = estimate(conv.size) / (problem.pixels * shape[0])
        gain = (conv_costs.channels_first_cost(target, problem) - cost) * scale
        turning = estimate(image.size) * conv_costs.TRANSPOSING / conv_costs.lanes(target)
        if gain + (turning if layouts.is_channels_last(image) else -turning) <= 0:
            return None
        self.gain += gain + turning * (conv.operands[0].op == "transpose")
        return _convolved(layouts.ordered(image, channels_last(len(shape))), filters, slides, method)


def _products_after(program: Program) -> Counter[Value]:
    """For each value, the longest chain of products that depends on it."""
    layers: Counter[Value] = Counter()
    for value in reversed(program.body):
        for operand in value.operands:
            layers[operand] = max(layers[operand], layers[value] + (value.op in ("conv", "matmul")))
    return layers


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
