"""From a code object to a `Program`."""

from __future__ import annotations

import dataclasses
import dis
import weakref
from types import CodeType

from sot_executor.capture import polyfills
from sot_executor.capture.bytecode.expansions import EXPANSIONS, PREFIXES, Micro
from sot_executor.capture.bytecode.program import Handler, Instr, Op, Program
from sot_executor.capture.bytecode.try_blocks import find_try_blocks

# By identity, since code objects from different files can be equal.
_programs: dict[int, tuple[Program, weakref.ref[CodeType]]] = {}


def decode(code: CodeType) -> Program:
    programs, key = _programs, id(code)
    if key not in programs:
        programs.setdefault(key, (_decode(code.replace()), weakref.ref(code, lambda _: programs.pop(key, None))))
    return programs[key][0]


def _decode(code: CodeType) -> Program:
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
    entry_offset, keywords = None, None
    for source in listing[body:]:
        index_at[source.offset] = len(instrs)
        if source.opname == "SET_FUNCTION_ATTRIBUTE":
            instrs[-1] = dataclasses.replace(instrs[-1], arg=instrs[-1].arg | source.arg)
            entry_offset = None
            continue
        entry_offset = source.offset if entry_offset is None else entry_offset
        if source.opname == "KW_NAMES":
            keywords = code.co_consts[source.arg or 0]
        if source.opname in PREFIXES:
            continue
        expansion = EXPANSIONS.get(source.opname)
        micros: list[Micro] = expansion(source) if expansion else [(Op.UNSUPPORTED, source.opname)]
        if keywords:
            micros = [(Op.CALL, (source.arg, keywords))]
        position, handler = source.positions or dis.Positions(), handlers.get(source.offset)
        for index, (op, arg) in enumerate(micros):
            restartable = index == 0 or micros[index - 1][0] is Op.APPLY
            target = arg if op is Op.JUMP else arg.target if op is Op.BRANCH else None
            jumps_back = target is not None and target <= source.offset and "NO_INTERRUPT" not in source.opname
            instrs.append(Instr(op, arg, entry_offset, index == 0, restartable, position, handler, target, jumps_back))
        entry_offset = keywords = None
    names = (*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars)
    program = Program(code, instrs, index_at, names, cell_slots, len(code.co_freevars), entries, polyfills.owns(code))
    if entries:
        program.try_blocks = find_try_blocks(program)
    return program
