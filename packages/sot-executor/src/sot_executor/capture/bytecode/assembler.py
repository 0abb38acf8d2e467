"""Code objects that start in the middle of a function.

All kinds keep the original's slots, so its instructions are reused byte for byte. The frame's
values arrive in *carriers*, which are extra free variables: those come last among the slots, so nothing is renumbered,
and each is emptied as it is read, so `locals()` never shows one.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from sot_executor.capture.bytecode.expansions import JUMP_IF_NONE, NULL_ABOVE_CALLABLE, SINCE_312
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.bytecode.loop_exits import EXIT_BYTES, exits_of
from sot_executor.capture.bytecode.program import Loop, Program

_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_RESUME_UNCHECKED = 2  # it skips the check for signals, which would raise outside the frame's handlers
_LONG_LOCATION = 14
_UNITS_PER_LOCATION = 8
_UNPACK_PAIR = [("UNPACK_SEQUENCE", 2), ("CACHE", 0)]
_LOAD_CHECKED = "LOAD_FAST_CHECK" if SINCE_312 else "LOAD_FAST"
_NO_LOCATION = bytes([0x80 | 15 << 3])  # for one code unit
_LEFT_LOOP = object()


def resume_code(program: Program, pc: int, bound: Sequence[bool], stack: Sequence[bool]) -> CodeType:
    """Code that runs `program` from `pc` to its end. It takes each bound slot, then each stack item but NULL."""
    prologue = _Prologue(program, sum(bound) + sum(stack))
    prologue.begin(generator=False)
    prologue.fill_slots(bound)
    prologue.fill_stack(stack)
    prologue.emit("JUMP_FORWARD", program.instrs[pc].offset // 2)
    return prologue.before_body()


def loop_code(program: Program, pc: int, bound: Sequence[bool], stack: Sequence[bool], loop: Loop) -> CodeType:
    """As `resume_code`, but on leaving `loop` it returns its frame, as a list that `frame_after_loop` reads."""
    code = resume_code(program, pc, bound, stack)
    body, constants, handlers = bytearray(code.co_code), [*code.co_consts, _LEFT_LOOP, NULL], bytearray()
    shift, marker, null = len(body) - len(program.code.co_code), len(constants) - 2, len(constants) - 1

    def append_slot(slot: int, depth: int) -> None:
        """Only an exception tells that a slot is unbound."""
        load, unbound = _encode([(_LOAD_CHECKED, slot)]), _encode([("POP_TOP", 0), ("LOAD_CONST", null)])
        start = len(body) // 2
        body.extend(load + _encode([("JUMP_FORWARD", len(unbound) // 2)]))
        handlers.extend(_handler(start, len(load) // 2, len(body) // 2, depth << 1))
        body.extend(unbound + _encode([("LIST_APPEND", 1)]))

    for offset, depth in exits_of(program, loop).items() if code.co_nlocals else ():
        end = shift + offset + EXIT_BYTES
        high, low = divmod((len(body) - end) // 2, 256)
        if high < 256:
            body[end - EXIT_BYTES : end] = _encode([("EXTENDED_ARG", high), ("JUMP_FORWARD", low)])
            body += _encode([("LOAD_CONST", marker), ("LOAD_CONST", len(constants)), ("BUILD_LIST", 2)])
            constants.append(offset)
            for slot in range(len(program.slot_names)):
                append_slot(slot, depth + 1)
            for below in range(depth, 0, -1):  # an item of the stack may be NULL too
                body += _encode([("SWAP", 2), ("STORE_FAST", 0), ("NOP", 0)])
                append_slot(0, below)
            body += _encode([("RETURN_VALUE", 0)])
    return code.replace(
        co_code=bytes(body),
        co_consts=tuple(constants),
        co_linetable=code.co_linetable + _NO_LOCATION * ((len(body) - len(code.co_code)) // 2),
        co_exceptiontable=code.co_exceptiontable + handlers,
    )


def frame_after_loop(program: Program, function: Any, result: Any) -> Frame[Any] | None:
    """For what `loop_code` has returned. None if it is the function's own result."""
    if type(result) is not list or not result or result[0] is not _LEFT_LOOP:
        return None
    end = 2 + len(program.slot_names)
    return Frame(program, function, result[2:end], result[: end - 1 : -1], program.index_at[result[1]])


def generator_code(program: Program) -> CodeType:
    """Code for a generator that is told, only when it first runs, where to start and with what.

    It takes one value, which `generator_plan` makes: nested pairs, from which it unpacks an item at a time.
    """
    prologue = _Prologue(program, 1)
    prologue.begin(generator=True)
    prologue.fill_slots([False])
    prologue.take()
    prologue.bytes += _encode([*_UNPACK_PAIR, ("POP_EXCEPT", 0)])
    for slot in range(len(program.slot_names)):
        prologue.bytes += _if_planned(*_UNPACK_PAIR, ("STORE_FAST", slot))
    push = _if_planned(*_UNPACK_PAIR, ("SWAP", 2)) + _if_planned(("PUSH_NULL", 0), ("SWAP", 2))
    jumps = b""  # written from the last to the first, since each must jump over those that follow it
    for offset in reversed(_entry_offsets(program)):
        jumps = _if_planned(("POP_TOP", 0), ("JUMP_FORWARD", (len(jumps) + offset) // 2)) + jumps
    prologue.bytes += push * program.code.co_stacksize + jumps
    return prologue.before_body()


def generator_plan(frame: Frame[Any], handled: BaseException | None) -> tuple[Any, Any]:
    """What `generator_code` needs to go on from `frame`. Each optional step is True if wanted, or else None."""
    program, steps = frame.program, list[Any]([handled])
    for value in frame.slots:
        steps += [None] if value is NULL else [True, value]
    for value in frame.stack:
        steps += [None, True] if value is NULL else [True, value, None]
    steps += [None, None] * (program.code.co_stacksize - len(frame.stack))
    steps += [None] * _entry_offsets(program).index(program.instrs[frame.pc].offset)
    plan: tuple[Any, Any] = (True, None)
    for step in reversed(steps):
        plan = (step, plan)
    return plan


def _entry_offsets(program: Program) -> list[int]:
    return [instr.offset for instr in program.instrs if instr.first]


def shadow_code(program: Program, pc: int, bound: Sequence[bool]) -> CodeType:
    """Code whose frame looks like `program` at instruction `pc`, and only makes one call.

    It takes each bound slot, then a callable and its tuple of arguments.
    """
    prologue = _Prologue(program, sum(bound) + 2)
    prologue.begin(generator=False)
    prologue.fill_slots(bound)
    prologue.fill_stack((True, False, True) if NULL_ABOVE_CALLABLE else (False, True, True))
    prologue.emit("CALL_FUNCTION_EX")
    prologue.emit("RETURN_VALUE")
    return prologue.alone_at(pc, generator=False)


def traceback_code(program: Program, pc: int, bound: Sequence[bool]) -> CodeType:
    """Code for a generator that is never started, whose frame looks like `program` at instruction `pc`.

    It takes each bound slot. Unlike the frame of a call, its frame keeps no caller alive.
    """
    prologue = _Prologue(program, sum(bound))
    prologue.fill_slots(bound)
    prologue.begin(generator=True)
    prologue.bytes += _encode([("LOAD_ASSERTION_ERROR", 0), ("RAISE_VARARGS", 1)])
    return prologue.alone_at(pc, generator=True)


class _Prologue:
    def __init__(self, program: Program, values: int) -> None:
        self.program = program
        self.bytes = bytearray()
        self.carriers = tuple(f"<{index}>" for index in range(values))
        self.next_carrier = len(program.slot_names)
        self.emit("COPY_FREE_VARS", len(program.code.co_freevars) + values)
        # These cells are replaced at once, but `locals()` looks through a cell only after a MAKE_CELL.
        for slot in program.cell_slots:
            self.emit("MAKE_CELL", slot)

    def begin(self, generator: bool) -> None:
        if generator:
            self.emit("RETURN_GENERATOR")
            self.emit("POP_TOP")
        self.emit("RESUME", _RESUME_UNCHECKED)

    def emit(self, name: str, arg: int = 0) -> None:
        self.bytes += _encode([(name, arg)])

    def take(self) -> None:
        self.emit("LOAD_DEREF", self.next_carrier)
        self.emit("DELETE_DEREF", self.next_carrier)
        self.next_carrier += 1

    def fill_slots(self, bound: Sequence[bool]) -> None:
        for slot, is_bound in enumerate(bound):
            if is_bound:
                self.take()
                self.emit("STORE_FAST", slot)
            elif slot == 0 and self.program.code.co_argcount:
                self.emit("DELETE_FAST", slot)

    def fill_stack(self, stack: Iterable[bool]) -> None:
        for present in stack:
            if present:
                self.take()
            else:
                self.emit("PUSH_NULL")

    def before_body(self) -> CodeType:
        code, units = self.program.code, len(self.bytes) // 2
        return self.base().replace(
            co_code=bytes(self.bytes) + code.co_code,
            co_linetable=_locations(units, code, dis.Positions()) + code.co_linetable,
            co_exceptiontable=bytes(_shifted_handlers(self.program, units)),
        )

    def alone_at(self, pc: int, generator: bool) -> CodeType:
        base = self.base()
        return base.replace(
            co_code=bytes(self.bytes),
            co_flags=base.co_flags & ~inspect.CO_GENERATOR | inspect.CO_GENERATOR * generator,
            co_linetable=_locations(len(self.bytes) // 2, base, self.program.instrs[pc].position),
            co_exceptiontable=b"",
        )

    def base(self) -> CodeType:
        code = self.program.code
        return code.replace(
            co_argcount=min(code.co_argcount, 1),  # `super()` wants to see that there was a first argument
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=code.co_flags & ~_STARRED,
            co_freevars=code.co_freevars + self.carriers,
            co_stacksize=code.co_stacksize + 3,
        )


def _encode(instrs: Iterable[tuple[str, int]]) -> bytes:
    return b"".join(
        (_encode([("EXTENDED_ARG", arg >> 8)]) if arg > 255 else b"") + bytes([dis.opmap[name], arg & 255])
        for name, arg in instrs
    )


def _if_planned(*instrs: tuple[str, int]) -> bytes:
    """Take the next step of a generator's plan, and skip `instrs` if it is None."""
    (jump, *caches), body = JUMP_IF_NONE, _encode(instrs)
    return _encode([*_UNPACK_PAIR, (jump, len(body) // 2), *((cache, 0) for cache in caches)]) + body


def _locations(units: int, code: CodeType, position: dis.Positions) -> bytes:
    """A location table that puts `units` code units at one position."""
    line = position.lineno or code.co_firstlineno
    extent = [
        (position.end_lineno or line) - line,
        *(0 if column is None else column + 1 for column in (position.col_offset, position.end_col_offset)),
    ]
    table, delta = bytearray(), line - code.co_firstlineno
    for start in range(0, units, _UNITS_PER_LOCATION):
        table.append(0x80 | _LONG_LOCATION << 3 | min(units - start, _UNITS_PER_LOCATION) - 1)
        for number in (abs(delta) << 1 | (delta < 0), *extent):
            table.extend(_continued(_digits(number)))
        delta = 0
    return bytes(table)


def _shifted_handlers(program: Program, units: int) -> Iterator[int]:
    for entry in program.exception_entries:
        start, target = entry.start // 2 + units, entry.target // 2 + units
        yield from _handler(start, (entry.end - entry.start) // 2, target, entry.depth << 1 | entry.lasti)


def _handler(*numbers: int) -> list[int]:
    """An entry of the exception table: its start, length and target, and twice its depth plus `lasti`."""
    first, *rest = (byte for number in numbers for byte in _continued(_digits(number)[::-1]))
    return [first | 0x80, *rest]


def _digits(number: int) -> list[int]:
    """Base-64 digits, least significant first."""
    return [number] if number < 64 else [number & 63, *_digits(number >> 6)]


def _continued(digits: list[int]) -> list[int]:
    return [digit | 64 for digit in digits[:-1]] + digits[-1:]
