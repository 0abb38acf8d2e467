"""A fused convolution as a batch of matrix products: filters are the rows, and windows the columns."""

from __future__ import annotations

from dataclasses import replace

from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.sizes import Size, may_exceed, volume
from sot_kernels.loops.layouts import flat_stride
from sot_kernels.loops.steps import Access, Depth, Loop, Patches

STENCIL_ROWS = 8  # of windows that a stencil sums together

_TALLEST_STENCIL = 15
_FEW_FILTERS = 4
_WIDEST_VECTOR = 16
_STENCIL_BLOCK = 4096  # elements, for the first-level cache
_USUAL_PLANES = 4  # when their size is not known yet


def as_products(loop: Loop) -> Loop:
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
    mapped = loop.map_accesses(regrouped)
    body = tuple(product if instr.op == "dot" else instr for instr in mapped.body)
    shape = (patches.batch, patches.groups, patches.filters, volume(patches.lengths))
    axes = [0, 1, 3] if is_stencil(product.attr.patches) and patches.filters == 1 else [0, 1, 2, 3]
    return replace(mapped, shape=shape, body=body).with_axes([a for a in axes if a in axes[-2:] or shape[a] != 1])


def is_stencil(patches: Patches | None) -> bool:
    """So few filters read each channel that gathering its patches would cost more than multiplying them."""
    return (
        patches is not None
        and patches.channels == 1
        and len(patches.slides) <= 2
        and not may_exceed(patches.filters, _FEW_FILTERS)
        and not any(may_exceed(slide.taps, _TALLEST_STENCIL) for slide in patches.slides[:-1])
    )


def stencil_block(patches: Patches) -> tuple[int, Size]:
    """How many planes of a stencil's sums wait for the epilogue, and how far apart: the last rows may overshoot."""
    plane = volume(patches.lengths)
    overshoot = (STENCIL_ROWS - 1) * (len(patches.slides) - 1) * patches.lengths[-1] + _WIDEST_VECTOR
    if not isinstance(plane, int) or not isinstance(overshoot, int):
        return _USUAL_PLANES, plane + overshoot
    pitch = -(-(plane + overshoot) // _WIDEST_VECTOR) * _WIDEST_VECTOR
    return max(1, _STENCIL_BLOCK // pitch), pitch


def _is_the_image_itself(patches: Patches) -> bool:
    is_pointwise = patches.slides == tuple(Slide(1, extent) for extent in patches.extents)
    return is_pointwise and flat_stride(patches.extents, patches.strides) == 1
