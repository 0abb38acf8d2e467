"""Fused convolutions. With channels first, filters are the rows of a batch of products, and windows the columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.loops.layouts import flat_stride
from sot_kernels.loops.steps import Access, Depth, Loop, Patches
from sot_kernels.schedule import costs
from sot_kernels.schedule.channels_last import schedule_directly
from sot_kernels.schedule.plan import Stencil, Step
from sot_kernels.schedule.products import as_gemm, scheduled
from sot_kernels.schedule.winograd import schedule_winograd
from sot_kernels.target import Target

_WIDEST_VECTOR = 16


def schedule_convolution(loop: Loop, target: Target) -> Iterator[Step]:
    if loop.patches and (method := loop.patches.method):
        yield from [schedule_winograd(loop, target)] if method.side else schedule_directly(loop, target)
        return
    loop = _as_products(loop)
    if loop.patches and _is_stencil(loop.patches):
        height, width = (1, *loop.patches.lengths)[-2:]
        rows = costs.even_part(height, costs.STENCIL_ROWS) if isinstance(height, int) else costs.STENCIL_ROWS
        room = costs.STENCIL_BLOCK + rows * width + 2 * _WIDEST_VECTOR
        yield scheduled(loop, Stencil(rows, costs.STENCIL_BLOCK), sums=room)
    else:
        yield as_gemm(loop, target)


def _as_products(loop: Loop) -> Loop:
    """Give the loop the axes batch, group, filter and window, without any of the first two that is 1."""
    assert loop.dot is not None
    dot, depth = loop.dot, loop.dot.attr
    patches: Patches = depth.patches

    def regrouped(access: Access) -> Access:
        strides = iter(access.strides)
        batch, row = (next(strides) if size != 1 else 0 for size in (patches.batch, patches.groups * patches.filters))
        return access._replace(strides=(batch, row * patches.filters, row, patches.window_stride(access) or 0))

    left, right = map(regrouped, dot.accesses)
    is_plain = _is_the_image_itself(patches)
    right = right._replace(strides=(right.strides[0], patches.channels * depth.right_stride, 0, int(is_plain)))
    product = dot._replace(accesses=(left, right), attr=Depth(*depth[:3]) if is_plain else depth)
    mapped = loop.map_accesses(regrouped).with_dot(product)
    shape = (patches.batch, patches.groups, patches.filters, volume(patches.lengths))
    axes = [0, 1, 3] if _is_stencil(product.attr.patches) and patches.filters == 1 else [0, 1, 2, 3]
    return replace(mapped, shape=shape).with_axes([a for a in axes if a in axes[-2:] or shape[a] != 1])


def _is_stencil(patches: Patches | None) -> bool:
    """So few filters read each channel that gathering its patches would cost more than multiplying them."""
    return (
        patches is not None
        and patches.channels == 1
        and len(patches.slides) <= 2
        and not may_exceed(patches.filters, costs.STENCIL_FILTERS)
        and not any(may_exceed(slide.taps, costs.TALLEST_STENCIL) for slide in patches.slides[:-1])
    )


def _is_the_image_itself(patches: Patches) -> bool:
    is_pointwise = patches.slides == tuple(Slide(1, extent) for extent in patches.extents)
    return is_pointwise and flat_stride(patches.extents, patches.strides) == 1
