"""The loops of a program, as sets of offsets: where control leaves each, and how deep the stack is there."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Iterator

from sot_executor.capture.bytecode.program import Loop, Program

_JUMPS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_ENDINGS = _JUMPS | {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_SKIPPED_BY_FOR_ITER = {"END_FOR": 2 if "TO_BOOL" in dis.opmap else 1}
EXIT_BYTES = 4  # an exit is overwritten with a jump of this length


def loops_around(program: Program, offset: int) -> dict[int, Loop]:
    """By the offsets of their heads, outermost first."""
    if program.loops is None:
        program.loops = dict(sorted(_natural_loops(program), key=lambda pair: -len(pair[1])))
    return {head: loop for head, loop in program.loops.items() if offset in loop}


def _natural_loops(program: Program) -> Iterator[tuple[int, Loop]]:
    """A loop is no range: since Python 3.12, the handlers within it are at the end of the code."""
    listing = list(dis.get_instructions(program.code))
    indices = {instr.offset: index for index, instr in enumerate(listing)}
    earlier: defaultdict[int, set[int]] = defaultdict(set)
    for index, instr in enumerate(listing):
        for later, _ in _successors(listing, indices, index):
            earlier[listing[later].offset].add(instr.offset)
    for entry in program.exception_entries:
        earlier[entry.target].update(range(entry.start, entry.end, 2))
    for head in {instr.target for instr in program.instrs if instr.jumps_back and instr.target is not None}:
        loop, pending = {head}, {offset for offset in earlier[head] if offset > head}
        while pending:
            loop |= pending
            pending = {before for offset in pending for before in earlier[offset]} - loop
        if 0 not in loop:  # or the jump only returns from a handler
            yield head, frozenset(loop)


def exits_of(program: Program, loop: Loop) -> dict[int, int]:
    """The offsets at which the code goes on after the instructions at `loop`, if nothing jumps to just behind them."""
    listing = list(dis.get_instructions(program.code))
    depths = _stack_depths(program, listing)
    indices = {instr.offset: index for index, instr in enumerate(listing)}
    entered = {instr.offset for instr in listing if instr.is_jump_target}
    entered.update(entry.target for entry in program.exception_entries)
    inside = [index for index, instr in enumerate(listing) if instr.offset in loop]
    targets = [
        listing[later + _SKIPPED_BY_FOR_ITER.get(listing[later].opname, 0)]
        for index in inside
        for later, _ in _successors(listing, indices, index)
        if listing[later].offset not in loop
    ]
    # A jump is too short to be overwritten, as is the one with which an outer loop often goes on.
    exits = {each.argval if each.opname in _JUMPS else each.offset for each in targets}.difference(loop)
    entered |= {*exits, *loop}
    last = len(program.code.co_code) - EXIT_BYTES
    return {offset: depths[offset] for offset in sorted(exits) if offset <= last and offset + 2 not in entered}


def _stack_depths(program: Program, listing: list[dis.Instruction]) -> dict[int, int]:
    indices = {instr.offset: index for index, instr in enumerate(listing)}
    pending = [(0, 0), *((indices[each.target], each.depth + 1 + each.lasti) for each in program.exception_entries)]
    depths: dict[int, int] = {}
    while pending:
        index, depth = pending.pop()
        if (instr := listing[index]).offset not in depths:
            depths[instr.offset] = depth
            for later, jumps in _successors(listing, indices, index):
                pending.append((later, depth + dis.stack_effect(instr.opcode, instr.arg, jump=jumps)))
    return depths


def _successors(listing: list[dis.Instruction], indices: dict[int, int], index: int) -> list[tuple[int, bool]]:
    instr = listing[index]
    jumped = [(indices[instr.argval], True)] if instr.opcode in dis.hasjrel else []
    return jumped if instr.opname in _ENDINGS or index + 1 == len(listing) else [*jumped, (index + 1, False)]
