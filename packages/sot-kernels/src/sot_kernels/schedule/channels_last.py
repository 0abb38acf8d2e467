"""Convolutions with channels last: windows are the rows of a product, and packed filters its columns."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from sot_kernels.ir.filters import Algorithm
from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.sizes import Shape, Size, dense_strides, volume
from sot_kernels.loops.layouts import flat_stride
from sot_kernels.loops.steps import Access, Buffer, Depth, Instr, Loop, Patches, Store, copy_loop
from sot_kernels.schedule import conv_costs, costs
from sot_kernels.schedule.axes import collapsed
from sot_kernels.schedule.plan import Depthwise, Indirect, Product
from sot_kernels.schedule.products import scheduled
from sot_kernels.target import Target

TABLE_SLACK = 32  # rows: tiles and vectors of addresses overshoot a block


def parts_of(loop: Loop) -> tuple[Instr, Patches, Algorithm]:
    assert loop.dot is not None
    patches: Patches = loop.dot.attr.patches
    assert patches.method is not None
    return loop.dot, patches, patches.method


def schedule_directly(loop: Loop, target: Target) -> Iterator[Loop]:
    """Live filters are packed first."""
    given, patches, method = parts_of(loop)
    (filters, image, *_), depth = given.accesses, given.attr
    if not method.is_packed:
        *packing, last = _packing(filters._replace(strides=(filters.strides[-1], depth.left_stride)), method)
        yield from (*packing, last)
        filters = last.stores[0].access
    groups, rows, columns = method.panels[0], volume(patches.lengths), method.shape[0] // method.panels[0]

    def regrouped(access: Access) -> Access:
        across = access.strides[-1]
        return access._replace(strides=(across * columns, patches.window_stride(access) or 0, across))

    operands = (
        filters._replace(strides=(math.prod(method.panels[1:]), 0, 0)),
        image._replace(strides=(method.shape[1], 0, 0)),
    )
    dot = Instr(
        "dot",
        "float32",
        (),
        operands,
        Depth(depth.length, method.panel, 1, patches if method.is_depthwise else _merged_axes(patches)),
    )
    loop = replace(loop.map_accesses(regrouped).with_dot(dot), shape=(groups, rows, columns))
    loop = loop.with_axes([1, 2]) if groups == 1 else loop
    if method.is_depthwise:
        yield _as_depthwise(loop, patches, method)
    else:
        is_large = conv_costs.has_large_filters(target, method)
        yield as_indirect(loop, target, conv_costs.ROWS_FOR_LARGE_FILTERS if is_large else conv_costs.ROWS)


def as_indirect(loop: Loop, target: Target, most_rows: int, into: str | None = None) -> Product:
    """`into` may say that tiles "store" or "add" to the result themselves, which then has room for more rows."""
    assert loop.dot is not None
    rows, panel, patches = loop.shape[-2], loop.dot.attr.left_stride, loop.dot.attr.patches
    taps, channels = patches.taps, patches.channels
    height = conv_costs.tile_rows(target, panel, most_rows if into else rows)
    tiles = -(-most_rows // height)
    block = height * (costs.even_part(-(-rows // height), tiles) if isinstance(rows, int) else tiles)
    k_block = (
        costs.even_part(taps, max(conv_costs.K_BLOCK // channels, 1)),
        costs.even_part(channels, conv_costs.K_BLOCK),
    )
    schedule = Indirect(height, block, *k_block, stores_directly=bool(into), accumulates=into == "add")
    pads = (channels + conv_costs.lanes(target)) * (patches.slides != (Slide(1, rows),))
    table = 2 * taps * (block + TABLE_SLACK)
    return scheduled(loop, schedule, sums=(block + height) * panel * (not into), table=table, zeros=pads)


def _as_depthwise(loop: Loop, patches: Patches, method: Algorithm) -> Product:
    width, most = patches.lengths[-1], conv_costs.DEPTHWISE_STRIP
    strip = costs.even_part(width, most) if isinstance(width, int) else most
    block = strip * max(conv_costs.DEPTHWISE_BLOCK // (strip * method.panel), 1)
    return scheduled(loop, Depthwise(strip, block), sums=block * method.panel, zeros=method.panel)


def _merged_axes(patches: Patches) -> Patches:
    """The pixels of a pointwise convolution are one long row, if they lie evenly."""
    step = flat_stride(patches.extents, patches.strides)
    if step is None or patches.slides != tuple(Slide(1, extent) for extent in patches.extents):
        return patches
    count = volume(patches.extents)
    return patches._replace(slides=(Slide(1, count),), extents=(count,), strides=(step,))


def _packing(filters: Access, method: Algorithm) -> Iterator[Loop]:
    """A plain transposition, and then a copy of whole vectors into panels."""
    groups, count, taps, channels, width = method.panels
    each, depth, (down, along) = method.shape[0] // groups, taps * channels, filters.strides
    columns = temporary((groups, depth, count * width))
    if each != count * width:
        yield zeros(columns, (groups, depth, count * width))
    source = filters._replace(strides=(each * down, along, down))
    yield without_unit_axes(copy_loop((groups, depth, each), source, columns))
    if count > 1 or min(taps, channels) > 1:
        group, line, _ = columns.strides
        source = columns._replace(strides=(group, width, line, taps * line, 1))
        yield without_unit_axes(copy_loop(method.panels, source, temporary(method.panels)))


def temporary(shape: Shape) -> Access:
    return Access(Buffer("temporary", "float32", volume(shape)), 0, dense_strides(shape))


def zeros(target: Access, shape: Shape) -> Loop:
    return without_unit_axes(Loop(shape, (Instr("const", "float32", attr=bytes(4)),), (Store(target, 0),)))


def without_unit_axes(loop: Loop) -> Loop:
    last: Size = len(loop.shape) - 1
    return collapsed(loop.with_axes([axis for axis, size in enumerate(loop.shape) if size != 1 or axis == last]))
