"""Convolutions of one image that are scaled and added up, as in a re-parameterisable block, become one convolution.

That changes only the rounding while all numbers are finite. So the program gains checks, and a host that cannot run
it another way when they fail must not use this rewrite.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.ir.composites import everywhere
from sot_kernels.ir.constants import constants_in
from sot_kernels.ir.primitives import Slide, Span, Window
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.sizes import Size, dims_in, estimate, volume
from sot_kernels.ir.sliding import convolve
from sot_kernels.ir.values import Value, apply, cast, equal, iota, reshape, size_value, update, whole, window
from sot_kernels.transforms.simplify import count_uses

_LARGEST = 2.0**40  # of a pixel or a weight, so that no sum of their products overflows
_SPREADING = {"add": 2, "sub": 2, "mul": 2, "div": 1}  # the operands that are finite if the result is
_PRODUCTS_FOR_A_WEIGHT = 32  # the multiplications that merging must save, for each weight that a run adds up


class _Branch(NamedTuple):
    conv: Value | None  # None stands for the image itself
    scales: tuple[Value, ...] = ()


class _Sum(NamedTuple):
    """A value that is a sum of branches, and of a bias for each channel."""

    image: Value
    branches: tuple[_Branch, ...]
    biases: tuple[tuple[Value, ...], ...] = ()  # the factors of each term

    @property
    def convs(self) -> list[Value]:
        return [branch.conv for branch in self.branches if branch.conv is not None]


def merge_branches(program: Program) -> Program:
    if sum(value.op == "conv" for value in program.body) < 2:
        return program
    constants = constants_in(program)
    sums = {value: found for value, found in _largest_sums(program).items() if _pays(found, constants)}
    if not sums:
        return program
    new = {value: value for value in program.params}
    checks: list[Value] = []
    watched = _watched(program, sums, checks)

    def rewrite(value: Value, operands: Sequence[Value]) -> Value:
        new[value] = _merged(sums[value], new, checks) if value in sums else with_operands(value, operands)
        if value in sums and value not in watched:
            checks.append(everywhere(abs(new[sums[value].image]) < _LARGEST))
        return new[value]

    merged = rebuild(program, rewrite)
    return replace(merged, checks=[*merged.checks, *checks])


def _largest_sums(program: Program) -> dict[Value, _Sum]:
    uses = count_uses(program)
    sums: dict[Value, _Sum] = {}
    for value in program.body:
        if value.op == "conv" and not dims_in(value.operands[1].shape):
            sums[value] = _Sum(value.operands[0], (_Branch(value),))
        elif value.op in ("add", "mul") and value.is_float and len(value.shape) > 2:
            parts = [x for x in value.operands if not _is_by_channel(x)]
            inner = [sums[x] if x in sums and uses[x] == 1 else _Sum(x, (_Branch(None),)) for x in parts]
            if len(set(parts)) == len(parts) and (found := _combined(value, inner)):
                sums[value] = found
                for part in parts:
                    if uses[part] == 1:
                        sums.pop(part, None)
    return sums


def _watched(program: Program, sums: Mapping[Value, _Sum], checks: list[Value]) -> set[Value]:
    """The values in which an infinity or a NaN would spread to an image that is checked, and so need no check."""
    watched: set[Value] = set()
    for value in reversed(program.body):
        if value in sums and value not in watched:
            watched.add(sums[value].image)
        elif value in watched and (value in sums or value.op == "conv"):
            conv = _widest(sums[value]) if value in sums else value
            if all(_covers(*pair, checks) for pair in zip(conv.attrs[0], conv.operands[0].shape[2:], strict=True)):
                watched.add(conv.operands[0])
        elif value in watched:
            watched.update(value.operands[: _SPREADING.get(value.op, 0)])
    return watched


def _covers(slide: Slide, extent: Size, checks: list[Value]) -> bool:
    """Whether windows read every pixel along an axis. With a symbolic remainder, half of a window's padding does."""
    overhang = slide.reach - slide.before - extent
    if (
        slide.dilation != 1
        or not isinstance(slide.before, int)
        or slide.before < 0
        or estimate(slide.taps) < slide.stride
    ):
        return False
    if isinstance(overhang, int) or not 0 < slide.stride - 1 <= slide.before == estimate(slide.taps) // 2:
        return isinstance(overhang, int) and overhang >= 0
    checks.append(size_value(overhang) >= 0)
    return True


def _is_by_channel(value: Value) -> bool:
    return value.op == "broadcast" and all(n == 1 for axis, n in enumerate(value.operands[0].shape) if axis != 1)


def _combined(value: Value, parts: Sequence[_Sum]) -> _Sum | None:
    if len(parts) == 1:
        (image, branches, biases), (factor,) = parts[0], (x.operands[0] for x in value.operands if _is_by_channel(x))
        if value.op == "add":
            return _Sum(image, branches, (*biases, (factor,)))
        scaled = tuple(_Branch(conv, (*scales, factor)) for conv, scales in branches)
        return _Sum(image, scaled, tuple((*factors, factor) for factors in biases))
    if len(parts) != 2 or value.op != "add" or parts[0].image is not parts[1].image:
        return None
    return _Sum(parts[0].image, parts[0].branches + parts[1].branches, parts[0].biases + parts[1].biases)


def _widest(found: _Sum) -> Value:
    return max(found.convs, key=lambda conv: estimate(conv.operands[1].size))


def _pays(found: _Sum, constants: set[Value]) -> bool:
    """Whether there are several convolutions, of which one has the taps of all, and enough pixels to repay a merge."""
    if len(found.convs) < 2:
        return False
    widest, filters = _widest(found), [conv.operands[1] for conv in found.convs]
    if any(_taps_within(branch, widest) is None for branch in found.branches):
        return False
    weights, pixels = sum(estimate(x.size) for x in filters), estimate(widest.shape[0] * volume(widest.shape[2:]))
    saved = pixels * (weights - estimate(widest.operands[1].size))
    return constants.issuperset(filters) or saved >= _PRODUCTS_FOR_A_WEIGHT * weights


def _taps_within(branch: _Branch, widest: Value) -> Window | None:
    """Where a branch's filters lie in those of the widest convolution."""
    slides, groups = widest.attrs
    own = (tuple(Slide(1, n) for n in widest.shape[2:]), groups) if branch.conv is None else branch.conv.attrs
    if own[1] != groups:
        return None
    spans = []
    for inner, outer in zip(own[0], slides, strict=True):
        shift, dilation = outer.before - inner.before, inner.dilation if inner.taps != 1 else outer.dilation
        if not isinstance(shift, int) or inner.stride != outer.stride:
            return None
        (start, off), (step, uneven) = divmod(shift, outer.dilation), divmod(dilation, outer.dilation)
        if off or uneven or start < 0 or start + step * (inner.taps - 1) >= outer.taps:
            return None
        spans.append(Span(start, inner.taps, step))
    return (*whole(widest.operands[1].shape[:2]), *spans)


def _merged(found: _Sum, new: Mapping[Value, Value], checks: list[Value]) -> Value:
    widest, image = _widest(found), new[found.image]
    terms: dict[Window, Value] = {}
    for branch in found.branches:
        spans = _taps_within(branch, widest)
        assert spans is not None
        weights = _identity(widest.operands[1]) if branch.conv is None else new[branch.conv.operands[1]]
        if branch.scales:
            scale = _product(new[x] for x in branch.scales)
            weights = weights * reshape(scale, (scale.shape[1], *[1] * (len(scale.shape) - 1)))
        terms[spans] = terms[spans] + weights if spans in terms else weights
    filters = terms.pop(whole(widest.operands[1].shape))
    for spans, weights in terms.items():
        filters = update(filters, spans, window(filters, spans) + weights)
    checks.append(everywhere(abs(filters) < _LARGEST))
    result = convolve(image, filters, *widest.attrs)
    biases = [_product(new[x] for x in factors) for factors in found.biases]
    return result + functools.reduce(operator.add, biases) if biases else result


def _product(factors: Iterator[Value]) -> Value:
    return functools.reduce(operator.mul, factors)


def _identity(like: Value) -> Value:
    """Filters of one tap that copy each channel."""
    count, channels, *taps = like.shape
    own = reshape(apply("fmod", iota(count), channels), (count, 1))
    return reshape(cast(equal(own, iota(channels)), like.dtype), (count, channels, *[1] * len(taps)))
