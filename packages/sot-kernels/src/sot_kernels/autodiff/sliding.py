"""The derivatives of sliding windows and of convolution."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

from sot_kernels.autodiff.sums import add_up, swapped
from sot_kernels.ir.composites import total
from sot_kernels.ir.primitives import Slide, Span, require
from sot_kernels.ir.sizes import Size, may_exceed, volume
from sot_kernels.ir.sliding import convolve_transposed, pad, windows
from sot_kernels.ir.values import (
    Value,
    concat,
    const,
    contract,
    narrow,
    reduce,
    reshape,
    transpose,
    update,
    whole,
    window,
)

_MOST_TAPS = 64  # each becomes a loop
_MOST_SUMS = 7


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
    require(all(isinstance(s.before, int) for s in slides), "the derivative of a convolution needs constant padding")
    margins = [margin(slide, size) for slide, size in zip(slides, image.shape[2:], strict=True)]
    placed = (slide._replace(before=slide.before - before) for slide, (before, _) in zip(slides, margins, strict=True))
    each = filters.shape[0] // groups if groups > 1 else filters.shape[0]
    # Both are [batch, group, channel or filter, *windows], and the patches then have their taps.
    padded = pad(image, margins)
    patches = windows(reshape(padded, (y.shape[0], groups, filters.shape[1], *padded.shape[2:])), placed)
    grouped = reshape(g, (y.shape[0], groups, each, *y.shape[2:]))
    by_filters = (_along_windows if each == 1 else _along_filters)(patches, grouped)
    return [convolve_transposed(g, filters, slides, image.shape[2:], groups), reshape(by_filters, filters.shape)]


def _along_filters(patches: Value, g: Value) -> Value:
    """One product for each group, over all the windows of the batch."""
    (batch, groups, each, *space), rank = g.shape, len(g.shape)
    lengths, taps = range(3, rank), range(rank, len(patches.shape))
    right = reshape(transpose(g, (1, 0, *lengths, 2)), (groups, volume((batch, *space)), each))
    return swapped(contract(transpose(patches, (1, 2, *taps, 0, *lengths)), right, 1 + len(taps)))


def _along_windows(patches: Value, g: Value) -> Value:
    """For one filter to a group. The taps in a row have a sum each, so that one loop can do them together."""
    rank, taps = len(g.shape), patches.shape[-1]
    g = reshape(g, (*g.shape, *[1] * (len(patches.shape) - rank)))
    parts = (
        [patches]
        if may_exceed(taps, _MOST_SUMS)
        else [narrow(patches, len(g.shape) - 1, i, 1) for i in range(cast(int, taps))]
    )
    return concat([total(reduce("add", part * g, range(3, rank)), [0]) for part in parts], len(g.shape) - 1)


def margin(slide: Slide, size: Size) -> tuple[Size, Size]:
    """Enough padding before and after an axis of `size` for every window to lie inside.

    An overhang that depends on a remainder may be negative, but by less than a stride, or another window would fit.
    """
    before, overhang = slide.before, slide.reach - slide.before - size
    after = max(0, overhang) if isinstance(overhang, int) else overhang + slide.stride - 1
    return max(0, before) if isinstance(before, int) else before, after
