"""A loop as a function of its own. `calls.py` says what it takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.calls import size_count, size_parameter
from sot_kernels.codegen.depthwise import emit_depthwise
from sot_kernels.codegen.emitter import Function, Int
from sot_kernels.codegen.few_rows import emit_dots, emit_streamed
from sot_kernels.codegen.flash import emit_flash
from sot_kernels.codegen.gemm import emit_gemm
from sot_kernels.codegen.indirect import emit_indirect
from sot_kernels.codegen.key_value import emit_key_tiles
from sot_kernels.codegen.nest import Callee, Frame, computed
from sot_kernels.codegen.packed import emit_packed, emit_rounding
from sot_kernels.codegen.paired import emit_paired
from sot_kernels.codegen.stencil import emit_stencil
from sot_kernels.codegen.threads import Share
from sot_kernels.codegen.transposition import emit_loop_or_transposition
from sot_kernels.ir.sizes import Size
from sot_kernels.loops.steps import Loop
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


def emit_kernel(kernel: Loop, target: Target) -> tuple[Function, dict[Callee, str]]:
    """The function, and the names by which it calls others."""
    places = len({access.buffer for access in kernel.accesses if access.buffer})
    scratch = [name for name, _ in kernel.scratch] if isinstance(kernel, Product) else []
    scratch += ["cursor"] * looks_ahead(kernel)
    names = [str(size_parameter(position)) for position in range(size_count(kernel))]
    pointers = places + len(scratch)
    fn = Function("void", ["ptr"] * pointers + ["i64"] * (len(names) + 2 * kernel.is_parallel))
    sizes = dict(zip(names, fn.parameters[pointers:], strict=False))

    def size(size: Size) -> Int:
        return computed(size, sizes)

    origins = {
        x: fn.parameters[x.buffer.position].at(size(x.offset), IN_MEMORY[x.buffer.dtype])
        if x.buffer
        else fn.reg(size(x.offset))
        for x in kernel.accesses
    }
    share = Share(*fn.parameters[pointers + len(names) :])
    frame = Frame(fn, target, size, origins, share, dict(zip(scratch, fn.parameters[places:], strict=False)), {})
    if isinstance(kernel, Product):
        _PRODUCTS[type(kernel.schedule)](frame, kernel, kernel.schedule)
    elif isinstance(kernel, Rounding):
        emit_rounding(frame, kernel)
    elif isinstance(kernel, Flash):
        emit_flash(frame, kernel)
    else:
        emit_loop_or_transposition(frame, kernel)
    return fn, frame.callees
