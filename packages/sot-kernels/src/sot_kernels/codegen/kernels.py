"""A loop as a function of its own. Loops that differ only in their memory and their run-time sizes share one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.depthwise import emit_depthwise
from sot_kernels.codegen.emitter import Function, Int
from sot_kernels.codegen.few_rows import emit_dots, emit_streamed
from sot_kernels.codegen.flash import emit_flash
from sot_kernels.codegen.gemm import emit_gemm
from sot_kernels.codegen.indirect import emit_indirect
from sot_kernels.codegen.key_value import emit_key_tiles
from sot_kernels.codegen.nest import Frame, computed
from sot_kernels.codegen.packed import emit_packed, emit_rounding
from sot_kernels.codegen.paired import emit_paired
from sot_kernels.codegen.stencil import emit_stencil
from sot_kernels.codegen.threads import Share
from sot_kernels.codegen.tiles import AnyTile
from sot_kernels.codegen.transposition import emit_loop_or_transposition
from sot_kernels.ir.sizes import Dim, Size, constant_term, dim, dims_in, map_dims
from sot_kernels.loops.steps import Access, Buffer, Loop
from sot_kernels.schedule.flash import Flash
from sot_kernels.schedule.lookahead import looks_ahead
from sot_kernels.schedule.packed import Rounding
from sot_kernels.schedule.plan import (
    Depthwise,
    Dots,
    Gemm,
    Indirect,
    KeyTiles,
    Packed,
    Paired,
    Product,
    Stencil,
    Streamed,
)
from sot_kernels.target import Target

_POINTER_REGISTERS = 12  # a loop with more accesses reaches neighbouring ones from one pointer

_PRODUCTS: dict[type, Callable[[Frame, Product, Any], None]] = {
    Gemm: emit_gemm,
    Paired: emit_paired,
    Streamed: emit_streamed,
    Dots: emit_dots,
    KeyTiles: emit_key_tiles,
    Stencil: emit_stencil,
    Indirect: emit_indirect,
    Depthwise: emit_depthwise,
    Packed: emit_packed,
}


@dataclass(frozen=True)
class Call:
    """`kernel(*places, *sizes)`, where each place is passed as its address. A product's scratch is among them.

    After the places comes the cursor, if it looks ahead. A parallel kernel also takes the number of the thread, and
    how many there are.
    """

    kernel: Loop
    places: list[Access]
    sizes: list[Size]


def as_call(loop: Loop) -> Call:
    places: dict[Hashable, tuple[Buffer, Access]] = {}
    sizes: dict[Hashable, tuple[Dim, Size]] = {}
    is_crowded = len(set(loop.accesses)) > _POINTER_REGISTERS

    def argument(size: Size, key: Hashable = None) -> Size:
        if isinstance(size, int) and key is None:
            return size
        return sizes.setdefault(key or size, (dim(f"n{len(sizes)}"), size))[0]

    def anonymous(access: Access) -> Access:
        strides = tuple(map(argument, access.strides))
        if access.buffer is None:  # even a constant offset is an argument, so that the turns of a loop share a kernel
            return Access(None, argument(access.offset, access), strides)
        key = access._replace(offset=access.offset - constant_term(access.offset)) if is_crowded else access
        parameter, first = places.setdefault(key, (_parameter(access.buffer.dtype, len(places)), access))
        return Access(parameter, access.offset - first.offset, strides)

    kernel = loop.map_accesses(anonymous)
    stores = tuple(store._replace(overwrites=False) for store in kernel.stores)
    kernel = replace(kernel, shape=tuple(map(argument, loop.shape)), stores=stores)
    scratch: list[Access] = []
    if isinstance(kernel, Product):
        scratch = [Access(buffer, 0, ()) for _, buffer in kernel.scratch]
        names = tuple((name, _parameter(x.dtype, -1)) for name, x in kernel.scratch)
        dot = kernel.product._replace(attr=map_dims(argument, kernel.product.attr))
        kernel = replace(kernel.with_dot(dot), scratch=names)
    return Call(kernel, [*(access for _, access in places.values()), *scratch], [size for _, size in sizes.values()])


def emit_kernel(kernel: Loop, target: Target) -> tuple[Function, set[AnyTile]]:
    """The function, and the register tiles that it calls."""
    places = len({access.buffer for access in kernel.accesses if access.buffer})
    scratch = [name for name, _ in kernel.scratch] if isinstance(kernel, Product) else []
    scratch += ["cursor"] * looks_ahead(kernel)
    names = [f"n{i}" for i in range(len(dims_in((kernel.shape, *kernel.accesses, kernel.dot))))]
    pointers = places + len(scratch)
    fn = Function("void", ["ptr"] * pointers + ["i64"] * (len(names) + 2 * kernel.is_parallel))
    sizes = dict(zip(names, fn.parameters[pointers:], strict=False))

    def size(size: Size) -> Int:
        return sizes[str(size)] if str(size) in sizes else computed(size, sizes)

    origins = {
        x: fn.parameters[x.buffer.position].at(size(x.offset), IN_MEMORY[x.buffer.dtype])
        if x.buffer
        else sizes[str(x.offset)]
        for x in kernel.accesses
    }
    share = Share(*fn.parameters[pointers + len(names) :])
    frame = Frame(fn, target, size, origins, share, dict(zip(scratch, fn.parameters[places:], strict=False)), set())
    if isinstance(kernel, Product):
        _PRODUCTS[type(kernel.schedule)](frame, kernel, kernel.schedule)
    elif isinstance(kernel, Rounding):
        emit_rounding(frame, kernel)
    elif isinstance(kernel, Flash):
        emit_flash(frame, kernel)
    else:
        emit_loop_or_transposition(frame, kernel)
    return fn, frame.tiles


@functools.cache
def _parameter(dtype: str, position: int) -> Buffer:
    return Buffer("param", dtype, 0, position)
