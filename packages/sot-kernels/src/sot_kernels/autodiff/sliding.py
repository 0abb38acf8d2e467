"""The derivatives of sliding windows and of convolution."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

from sot_kernels.autodiff.sums import add_up, swapped
from sot_kernels.ir.primitives import Slide, Span, require
from sot_kernels.ir.sizes import Size, may_exceed, volume
from sot_kernels.ir.sliding import convolve_transposed, pad, windows
from sot_kernels.ir.values import Value, const, reshape, transpose, update, whole, window

_MOST_TAPS = 64  # each becomes a loop


def of_windows(g: Value, y: Value, x: Value) -> list[Value]:
    slides: Sequence[Slide] = y.attrs[0]
    rank = len(x.shape)
    require(not may_exceed(volume(y.shape[rank:]), _MOST_TAPS), "the windows are too large for a derivative")
    terms = []
    for taps in itertools.product(*(range(cast(int, slide.taps)) for slide in slides)):
        part = reshape(window(g, (*whole(y.shape[:rank]), *(Span(tap, 1) for tap in taps))), y.shape[:rank])
        places = (Span(s.dilation * tap - s.before, s.length, s.stride) for s, tap in zip(slides, taps, strict=True))
        terms.append(update(const(0, x.dtype, x.shape), (*whole(x.shape[: -len(slides)]), *places), part))
    return [add_up(terms)]


def of_conv(g: Value, y: Value, image: Value, filters: Value) -> list[Value]:
    slides, groups = y.attrs
    rank = len(image.shape)
    lengths, taps = range(2, rank), range(rank, 2 * rank - 2)
    margins = [(_at_least_zero(s.before), _overhang(s, size)) for s, size in zip(slides, image.shape[2:], strict=True)]
    placed = (slide._replace(before=slide.before - before) for slide, (before, _) in zip(slides, margins, strict=True))
    patches = transpose(windows(pad(image, margins), placed), (1, *taps, 0, *lengths))
    # One product for each group, over all the windows of the batch.
    count, each = volume((y.shape[0], *y.shape[2:])), filters.shape[0] // groups if groups > 1 else filters.shape[0]
    left = reshape(patches, (groups, volume(filters.shape[1:]), count))
    right = transpose(reshape(transpose(g, (0, *lengths, 1)), (count, groups, each)), (1, 0, 2))
    by_filters = reshape(swapped(left @ right), filters.shape)
    return [convolve_transposed(g, filters, slides, image.shape[2:], groups), by_filters]


def _at_least_zero(size: Size) -> int:
    require(isinstance(size, int), "the derivative of a convolution needs constant taps and padding")
    return max(0, cast(int, size))


def _overhang(slide: Slide, size: Size) -> int:
    """How far the last window goes past the end. If that depends on a remainder, it is less than a window."""
    exact = slide.reach - slide.before - size
    return _at_least_zero(exact if isinstance(exact, int) else slide.dilation * (slide.taps - 1))
