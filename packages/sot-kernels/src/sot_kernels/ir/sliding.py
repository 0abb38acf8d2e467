"""Windows that slide over the last axes of a value: convolution, its transpose, and what pooling needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import cast

from sot_kernels.ir.primitives import Slide, Span, require
from sot_kernels.ir.sizes import Size, volume
from sot_kernels.ir.values import (
    Operand,
    Value,
    as_value,
    broadcast,
    const,
    make,
    reshape,
    transpose,
    update,
    whole,
    window,
)


def pad(x: Value, widths: Sequence[tuple[Size, Size]], fill: Operand = 0) -> Value:
    """`widths` says how much goes before and after each of the last axes."""
    sides = list(zip([(0, 0)] * (len(x.shape) - len(widths)) + list(widths), x.shape, strict=True))
    filled = broadcast(as_value(fill, x.dtype), (before + size + after for (before, after), size in sides))
    return update(filled, (Span(before, size) for (before, _), size in sides), x)


def windows(x: Value, slides: Iterable[Slide]) -> Value:
    """A view in which the last axes give way to the windows along each, and then their taps. All lie inside `x`."""
    return make("windows", [x], tuple(slides))


def convolve(image: Value, filters: Value, slides: Iterable[Slide], groups: int = 1) -> Value:
    """Correlate `[batch, channels, *space]` with `[filters, channels / groups, *taps]`. Outside the image is 0."""
    result = make("conv", [image, filters], tuple(slides), groups)
    (slides, _), taps = result.attrs, filters.shape[2:]
    if groups == 1 and taps == image.shape[2:] and all(s == Slide(s.taps, 1, s.stride) for s in slides):
        rows, columns = (reshape(x, (x.shape[0], volume(x.shape[1:]))) for x in (image, filters))
        return reshape(rows @ transpose(columns, (1, 0)), result.shape)  # one window covers the image
    return result


def convolve_transposed(
    x: Value, filters: Value, slides: Sequence[Slide], space: Sequence[Size], groups: int = 1
) -> Value:
    """The adjoint of `convolve(image, filters, slides, groups)`, for an image whose last axes are `space`.

    Positions that are equal modulo the stride meet the same taps, so each such phase is a convolution of stride 1.
    """
    count, channels, *taps = filters.shape
    each = count // groups if isinstance(count, int) else count
    grouped = reshape(filters, (groups, each, channels, *taps))
    swapped = transpose(grouped, (0, 2, 1, *range(3, len(grouped.shape))))
    if all(
        s.taps == s.stride and (s.dilation, s.before, s.reach) == (1, 0, n) for s, n in zip(slides, space, strict=True)
    ):
        return _unfolded(x, swapped, groups)
    lengths = [_phase_length(slide, size) for slide, size in zip(slides, space, strict=True)]
    leading = (x.shape[0], groups * channels)
    result = const(0, x.dtype, (*leading, *(slide.stride * n for slide, n in zip(slides, lengths, strict=True))))
    for phases in itertools.product(*map(_phases, slides, lengths)):
        places, picked, inner = zip(*phases, strict=True)
        part = window(swapped, (*whole(swapped.shape[:3]), *picked))
        part = convolve(x, reshape(part, (groups * channels, *part.shape[2:])), inner, groups)
        result = update(result, (*whole(leading), *places), part)
    return window(result, whole((*leading, *space)))


def _unfolded(x: Value, filters: Value, groups: int) -> Value:
    """Windows that tile the image: each tap is one more filter of a pointwise convolution, and then a pixel shuffle."""
    (_, channels, each, *taps), (batch, _, *space), rank = filters.shape, x.shape, len(x.shape) - 2
    by_tap = transpose(filters, (0, *range(3, 3 + rank), 1, 2))
    rows = reshape(by_tap, (groups * volume(taps) * channels, each, *[1] * rank))
    planes = reshape(convolve(x, rows, [Slide(1, n) for n in space], groups), (batch, groups, *taps, channels, *space))
    pixels = (axis for i in range(rank) for axis in (3 + rank + i, 2 + i))
    lengths = (n * tap for n, tap in zip(space, taps, strict=True))
    return reshape(transpose(planes, (0, 1, 2 + rank, *pixels)), (batch, groups * channels, *lengths))


def _phase_length(slide: Slide, size: Size) -> Size:
    """Enough positions in each phase to cover `size`. An unknown remainder is less than one more window."""
    if slide.stride == 1:
        return size
    if isinstance(size, int):
        return -(-size // slide.stride)
    excess = size - slide.stride * slide.length
    if not isinstance(excess, int):
        excess = slide.dilation * (slide.taps - 1) - slide.before
    return slide.length - (-_constant(excess) // slide.stride)


def _phases(slide: Slide, length: Size) -> Iterable[tuple[Span, Span, Slide]]:
    """For each phase that meets any tap: its positions, those taps from the last, and their slide over the operand."""
    taps, _, stride, dilation, before = slide
    if stride == 1:
        yield (
            Span(0, length),
            Span(taps - 1, taps, -1),
            Slide(taps, length, 1, dilation, dilation * (taps - 1) - before),
        )
        return
    common = math.gcd(stride, dilation)
    for phase in range(stride):
        shift = phase + _constant(before)
        if met := [tap for tap in range(_constant(taps)) if (shift - tap * dilation) % stride == 0]:
            inner = Slide(len(met), length, 1, dilation // common, (met[-1] * dilation - shift) // stride)
            yield Span(phase, length, stride), Span(met[-1], len(met), -stride // common), inner


def _constant(size: Size) -> int:
    require(isinstance(size, int), "a strided transposed convolution needs constant taps and padding")
    return cast(int, size)
