"""From a code object to a `Program`."""

from __future__ import annotations

import dataclasses
import dis
import weakref
from types import CodeType

from sot_executor.capture import polyfills
from sot_executor.capture.bytecode.expansions import EXPANSIONS, PREFIXES, Micro
from sot_executor.capture.bytecode.listing import list_instructions
from sot_executor.capture.bytecode.program import Handler, Instr, Op, Program
from sot_executor.capture.bytecode.try_blocks import find_try_blocks

_APPLY, _BRANCH, _JUMP = Op.APPLY, Op.BRANCH, Op.JUMP  # reading a member of an enum is slow
# By identity, since code objects from different files can be equal.
_programs: dict[int, tuple[Program, weakref.ref[CodeType]]] = {}


def decode(code: CodeType) -> Program:
    programs, key = _programs, id(code)
    if key not in programs:
        programs.setdefault(key, (_decode(code.replace()), weakref.ref(code, lambda _: programs.pop(key, None))))
    return programs[key][0]


def _decode(code: CodeType) -> Program:
    listing = list_instructions(code)
    # What precedes RESUME sets up cells and generators, which the executor does as it makes a frame.
    body = next(index for index, instr in enumerate(listing) if instr.opname == "RESUME")
    cell_slots = tuple(instr.arg for instr in listing[:body] if instr.opname == "MAKE_CELL")
    entries = dis.Bytecode(code).exception_entries if code.co_exceptiontable else []  # type: ignore[attr-defined]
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
            keywords = code.co_consts[source.arg]
        if source.opname in PREFIXES:
            continue
        expansion = EXPANSIONS.get(source.opname)
        micros: list[Micro] = expansion(source) if expansion else [(Op.UNSUPPORTED, source.opname)]
        if keywords:
            micros = [(Op.CALL, (source.arg, keywords))]
        position, handler = source.positions, handlers.get(source.offset)
        first = restartable = True
        for op, arg in micros:
            target = arg if op is _JUMP else arg.target if op is _BRANCH else None
            jumps_back = target is not None and target <= source.offset and "NO_INTERRUPT" not in source.opname
            instrs.append(Instr(op, arg, entry_offset, first, restartable, position, handler, target, jumps_back))
            first, restartable = False, op is _APPLY
        entry_offset = keywords = None
    names = (*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars)
    program = Program(code, instrs, index_at, names, cell_slots, len(code.co_freevars), entries, polyfills.owns(code))
    if entries:
        program.try_blocks = find_try_blocks(program)
    return program
