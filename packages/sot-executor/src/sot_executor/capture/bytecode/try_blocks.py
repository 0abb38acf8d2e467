"""Recovering `try` and `with` statements from a code object's exception table."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from sot_executor.capture.bytecode.program import Handler, Instr, Op, Program, TryBlocks
from sot_executor.capture.polyfills import opcodes

# Neither a signal handler nor a lack of memory is likely to raise one of these.
_ORDINARY_ERRORS = frozenset(
    """
    AssertionError AttributeError ImportError IndexError KeyError LookupError ModuleNotFoundError NameError
    NotImplementedError StopIteration TypeError ValueError ZeroDivisionError
    """.split()
)
_CALLS = (Op.CALL, Op.CALL_SPREAD)
_NEVER_FALL_THROUGH = (Op.JUMP, Op.RETURN, Op.RAISE, Op.RERAISE, Op.RAISE_HANDLED)


def find_try_blocks(program: Program) -> TryBlocks:
    instrs = program.instrs
    bodies: defaultdict[int, list[int]] = defaultdict(list)  # by the first instruction of the handler
    for index, instr in enumerate(instrs):
        for start in _enclosing_handlers(program, instr.handler):
            bodies[start].append(index)
    catching = {start: body for start, body in bodies.items() if _may_catch_interrupts(program, start)}
    normal = _reachable(program, [0])
    handling = _reachable(program, bodies) - normal
    # The compiler copies each `finally`, and each call of `__exit__`, for the path on which nothing is raised.
    positions = {instrs[index].position for index in handling}
    entering = {index for index, instr in enumerate(instrs) if _applies(instr, opcodes.enter)}
    managed = {start: body for start, body in bodies.items() if _applies(instrs[start + 1], opcodes.exit_with_error)}

    def ends_of(blocks: Mapping[int, list[int]]) -> frozenset[int]:
        return frozenset(end for start, body in blocks.items() for end in _ends(program, body, start, normal))

    return TryBlocks(
        protected=frozenset(itertools.chain(*bodies.values())),
        catching=frozenset(itertools.chain(*catching.values())),
        starts=frozenset(body[0] for body in catching.values()),
        ends=ends_of(catching),
        with_ends=ends_of(managed),
        entering=frozenset(entering),
        cleanup=frozenset({index for index, instr in enumerate(instrs) if instr.position in positions} - entering),
    )


def _enclosing_handlers(program: Program, handler: Handler | None) -> Iterator[int]:
    """Innermost first, and without the handlers that the compiler adds for its own purposes."""
    while handler is not None:
        start = program.index_at[handler.target]
        first = program.instrs[start]
        if first.op is Op.ENTER_HANDLER:
            yield start
        handler = None if first.handler == handler else first.handler


def _may_catch_interrupts(program: Program, start: int) -> bool:
    """Whether the handler is a chain of `except` clauses, of which one is bare or names an unusual class."""
    instrs, index, is_unusual = program.instrs, start + 1, False
    while instrs[index].op is not Op.POP:
        instr = instrs[index]
        if _applies(instr, opcodes.exception_matches):
            if is_unusual:
                return True
            index = program.index_at[next(later for later in instrs[index:] if later.op is Op.BRANCH).arg.target]
        elif instr.op in (Op.LOAD_GLOBAL, Op.LOAD_SLOT, Op.LOAD_CELL):
            index, is_unusual = index + 1, is_unusual or instr.arg not in _ORDINARY_ERRORS
        elif _applies(instr, getattr) or _applies(instr, opcodes.build_tuple):
            index += 1
        else:
            return False
    return True


def _ends(program: Program, body: list[int], start: int, normal: set[int]) -> set[int]:
    """Where `body` goes on after its last call or loop, which is where the interpreter last looks for signals."""
    instrs = program.instrs
    own = [index for index in body if (handler := instrs[index].handler) and program.index_at[handler.target] == start]
    checks = {index for index in own if instrs[index].op in _CALLS or instrs[index].jumps_back}
    outside = set(range(len(instrs))).difference(body)
    ends = {index + 1 for index in checks if {index, index + 1} <= normal}
    ends -= {later for index in outside for later in _successors(program, index)}
    return {end for end in ends if not checks & _reachable(program, [end], checks | outside)}


def _successors(program: Program, index: int) -> set[int]:
    """Without an exception being raised."""
    instr = program.instrs[index]
    jumped = set() if instr.target is None else {program.index_at[instr.target]}
    return jumped if instr.op in _NEVER_FALL_THROUGH or index + 1 == len(program.instrs) else {*jumped, index + 1}


def _reachable(program: Program, starts: Iterable[int], stops: Iterable[int] = ()) -> set[int]:
    found, pending = set[int](), set(starts)
    while pending:
        found |= pending
        pending = {later for index in pending.difference(stops) for later in _successors(program, index)} - found
    return found


def _applies(instr: Instr, function: object) -> bool:
    return instr.op is Op.APPLY and instr.arg.function is function
