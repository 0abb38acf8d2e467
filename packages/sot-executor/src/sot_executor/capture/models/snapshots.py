"""The dict that `locals()` returns."""

from __future__ import annotations

from types import CellType

from sot_executor.base import reasons
from sot_executor.capture.bytecode.expansions import SINCE_313
from sot_executor.capture.bytecode.frame import NULL
from sot_executor.capture.bytecode.program import Op, Program
from sot_executor.capture.polyfills.opcodes import merge_keywords
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm import emulated_iterators
from sot_executor.capture.vm.registry import models

_FRAME_READERS = frozenset({"locals", "vars", "dir", "eval", "exec"})


@models(locals)
def snapshot(t: Trace, /) -> Value:
    if not t.frames or t.frames[-1].program.hidden:
        raise reasons.OPAQUE_CALL(name="locals")
    frame = t.frames[-1]
    program, code = frame.program, frame.program.code
    # Before 3.13 a frame has one such dict, which every call refreshes. Only a real frame can keep it.
    if not (SINCE_313 or _is_copied_at_once(program, frame.pc) or _is_the_only_call(program, frame.pc)):
        raise reasons.FRAME_INSPECTION(name="locals()")
    pairs = []
    for name, value in zip(program.slot_names, frame.slots, strict=True):
        if value is NULL:
            continue
        is_cell = name in code.co_cellvars + code.co_freevars and type(value.obj) is CellType
        if contents := fields.read_cell(t, value) if is_cell else value:
            emulated_iterators.expose(t, contents)
            pairs.append((const(name), contents))
    return mappings.new_dict(t, pairs)


def _is_copied_at_once(program: Program, pc: int) -> bool:
    following = program.instrs[pc]
    return following.op is Op.APPLY and following.arg.function is merge_keywords


def _is_the_only_call(program: Program, pc: int) -> bool:
    readers = [instr for instr in program.instrs if instr.op is Op.LOAD_GLOBAL and instr.arg in _FRAME_READERS]
    jumps = [instr for instr in program.instrs[pc:] if instr.op in (Op.JUMP, Op.BRANCH)]
    comes_back = any(program.index_at[jump.arg if jump.op is Op.JUMP else jump.arg.target] < pc for jump in jumps)
    return len(readers) == 1 and not comes_back
