"""From a code object to a `Program`."""

from __future__ import annotations

import dataclasses
import dis
import functools
from types import CodeType

from sot_executor.capture import polyfills
from sot_executor.capture.bytecode.program import Handler, Instr, Op, Program
from sot_executor.capture.bytecode.spellings import PREFIXES, SPELLINGS


def decode(code: CodeType) -> Program:
    # Code objects from different files can compare equal, so the identity is part of the key.
    return _decode(code, id(code))


@functools.lru_cache(maxsize=4096)
def _decode(code: CodeType, _identity: int) -> Program:
    listing = list(dis.get_instructions(code))
    # What precedes RESUME sets up cells and generators, which the executor does as it makes a frame.
    body = next(index for index, instr in enumerate(listing) if instr.opname == "RESUME")
    cell_slots = tuple(instr.arg or 0 for instr in listing[:body] if instr.opname == "MAKE_CELL")
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = {
        offset: Handler(entry.target, entry.depth, entry.lasti)
        for entry in entries
        for offset in range(entry.start, entry.end, 2)
    }
    instrs: list[Instr] = []
    index_at: dict[int, int] = {}
    entrance, keywords = None, None
    for source in listing[body:]:
        index_at[source.offset] = len(instrs)
        if source.opname == "SET_FUNCTION_ATTRIBUTE":
            instrs[-1] = dataclasses.replace(instrs[-1], arg=instrs[-1].arg | source.arg)
            entrance = None
            continue
        entrance = source.offset if entrance is None else entrance
        if source.opname == "KW_NAMES":
            keywords = code.co_consts[source.arg or 0]
        if source.opname in PREFIXES:
            continue
        spelling = SPELLINGS.get(source.opname)
        micros = spelling(source) if spelling else [(Op.UNSUPPORTED, source.opname)]
        if keywords:
            micros = [(Op.CALL, (source.arg, keywords))]
        position, handler = source.positions or dis.Positions(), handlers.get(source.offset)
        for index, (op, arg) in enumerate(micros):
            restartable = index == 0 or micros[index - 1][0] is Op.APPLY
            instrs.append(Instr(op, arg, entrance, index == 0, restartable, position, handler))
        entrance = keywords = None
    names = (*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars)
    return Program(code, instrs, index_at, names, cell_slots, entries, polyfills.owns(code))
