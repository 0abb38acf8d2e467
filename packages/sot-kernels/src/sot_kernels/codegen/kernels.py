"""A loop as a function of its own. Loops that differ only in their memory and their run-time sizes share one."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from sot_kernels.codegen.emitter import Function, Int
from sot_kernels.codegen.gemm import AnyTile, emit_product
from sot_kernels.codegen.jit import Code, link
from sot_kernels.codegen.nest import Frame, computed
from sot_kernels.codegen.stencil import emit_stencil
from sot_kernels.codegen.team import Share
from sot_kernels.codegen.transposition import emit_loop_or_transposition
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import Dim, Size, dim, dims_in, map_dims
from sot_kernels.loops.steps import Access, Buffer, Loop
from sot_kernels.schedule.convolutions import is_stencil
from sot_kernels.target import Target

_ANY_BUFFER = {dtype: Buffer("temporary", dtype, 0) for dtype in DTYPES}
_KERNELS_KEPT = 1024


@dataclass(frozen=True)
class Call:
    """`kernel(*places, *sizes)`, where each place is passed as its address, or as its offset if it has no buffer.

    After the places comes the cursor, if it looks ahead. A shared kernel also takes the number of the thread, and
    how many there are.
    """

    kernel: Loop
    places: list[Access]
    sizes: list[Dim]


def as_call(loop: Loop) -> Call:
    places = {access: position for position, access in enumerate(dict.fromkeys(loop.accesses))}
    sizes: dict[Dim, Dim] = {}

    def argument(size: Size) -> Size:
        return sizes.setdefault(size, dim(f"n{len(sizes)}")) if isinstance(size, Dim) else size

    def anonymous(access: Access) -> Access:
        # The offset has gone into the address, so that field is free to say which argument this is.
        return Access(
            access.buffer and _ANY_BUFFER[access.buffer.dtype], places[access], tuple(map(argument, access.strides))
        )

    kernel = loop.map_accesses(anonymous)
    body = tuple(i._replace(attr=map_dims(argument, i.attr)) if i.op == "dot" else i for i in kernel.body)
    stores = tuple(store._replace(overwrites=False) for store in kernel.stores)
    workspace = loop.workspace and _ANY_BUFFER[loop.workspace.dtype]
    kernel = replace(kernel, shape=tuple(map(argument, loop.shape)), body=body, stores=stores, workspace=workspace)
    return Call(kernel, [*places, *([Access(loop.workspace, 0, ())] if loop.workspace else [])], list(sizes))


def emit_kernel(kernel: Loop, target: Target) -> tuple[Function, set[AnyTile]]:
    places = list(dict.fromkeys(kernel.accesses))
    names = [dim(f"n{i}") for i in range(len(dims_in((kernel.shape, *places, kernel.dot))))]
    kinds = ["ptr" if access.buffer else "i64" for access in places]
    kinds += ["ptr"] * ((kernel.workspace is not None) + kernel.looks_ahead)
    fn = Function("void", kinds + ["i64"] * (len(names) + 2 * kernel.is_shared))
    sizes = dict(zip(names, fn.parameters[len(kinds) :], strict=False))

    def size(size: Size) -> Int:
        if not isinstance(size, Dim):
            return size
        return sizes[size] if size in sizes else computed(size, {str(name): reg for name, reg in sizes.items()})

    share = Share(*fn.parameters[len(kinds) + len(names) :])
    frame = Frame(fn, target, size, dict(zip(places, fn.parameters, strict=False)), share)
    if is_stencil(kernel.patches):
        emit_stencil(frame, kernel, fn.parameters[len(places)])
        return fn, set()
    if kernel.dot:
        workspace = fn.parameters[len(places)] if kernel.workspace else None
        return fn, emit_product(frame, kernel, workspace, fn.parameters[len(kinds) - 1] if kernel.looks_ahead else None)
    emit_loop_or_transposition(frame, kernel)
    return fn, set()


@functools.lru_cache(_KERNELS_KEPT)
def load_kernel(kernel: Loop, target: Target) -> Code:
    fn, tiles = emit_kernel(kernel, target)
    return link(fn, target, {tile.name: _load_tile(tile, target) for tile in tiles})


@functools.cache
def _load_tile(tile: AnyTile, target: Target) -> Code:
    return link(tile.emit(target), target)
