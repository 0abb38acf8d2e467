"""Loops over one block of a product, whose extents the code around them computes."""

from __future__ import annotations

from dataclasses import replace

from sot_kernels.codegen.calls import as_general_call
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.transposition import emit_loop_or_transposition
from sot_kernels.ir.sizes import Size, dim
from sot_kernels.loops.steps import Access, Buffer, Instr, Loop
from sot_kernels.schedule.plan import Product

_ROWS, _COLUMNS = dim("rows"), dim("columns")


def emit_epilogue(frame: Frame, loop: Product, block: Reg, pitch: Size, rows: Int, columns: Int) -> None:
    """The rest of a loop's body, on a block of its last two axes for which the "dot" is known."""
    products = block_access(loop.product.dtype, pitch)
    inner = loop.with_axes([-2, -1])
    body = tuple(Instr("load", i.dtype, (), (products,)) if i.op == "dot" else i for i in inner.body)
    origins = {new: frame.origins[old] for old, new in zip(loop.accesses, inner.accesses, strict=True)}
    emit = call_block if loop.is_outlined else emit_block
    emit(replace(frame, origins={**origins, products: block}), Loop((), body, inner.stores), rows, columns)


def emit_block(frame: Frame, loop: Loop, rows: Int, columns: Int) -> None:
    emit_loop_or_transposition(*_with_extents(frame, loop, rows, columns))


def call_block(frame: Frame, loop: Loop, rows: Int, columns: Int) -> None:
    """The same out of line, where products of other sizes share it."""
    frame, loop = _with_extents(frame, loop, rows, columns)
    indices = {x: dim(f"index {n}") for n, x in enumerate(loop.accesses) if x.buffer is None}
    frame = frame.knowing({name: frame.origins[x] for x, name in indices.items()})
    call = as_general_call(loop.map_accesses(lambda x: x._replace(offset=indices.get(x, x.offset))), frame.target)
    frame.call(call.kernel, *(frame.origins[place] for place in call.places), *map(frame.size, call.sizes))


def _with_extents(frame: Frame, loop: Loop, rows: Int, columns: Int) -> tuple[Frame, Loop]:
    extents: dict[Size, Int] = {_ROWS: rows, _COLUMNS: columns}
    shape = tuple(extent if isinstance(extent, int) else name for name, extent in extents.items())
    return frame.knowing(extents), replace(loop, shape=shape)


def block_access(dtype: str, pitch: Size) -> Access:
    return Access(Buffer("temporary", dtype, 0), 0, (pitch, 1))
