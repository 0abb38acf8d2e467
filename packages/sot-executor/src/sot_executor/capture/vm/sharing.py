"""Objects that other threads, or signal handlers, change while a call runs: queues, and flags that a loop waits for."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from types import CellType
from typing import Any

from sot_executor.base import cpython, reasons, threads
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.bytecode.program import Op
from sot_executor.capture.trace import mappings, sequences
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm.locations import is_users
from sot_guards import MISSING

TAKING = cpython.Types(list.pop, deque.pop, deque.popleft, set.pop, dict.popitem, next)
_SOURCES: tuple[type, ...] = (list, deque, set, dict, itertools.count, type(iter([])), type(iter(range(0))))
_FIRST_CHECK = {False: 4, True: 1024}  # the turn of a `while` and of a `for` loop; later checks are twice as far apart


def has_other_threads(t: Trace) -> bool:
    return bool(t.pin(t.query(threads.program_has_several)))


def refuse_to_take_shared(t: Trace, args: Sequence[Value]) -> None:
    """Before a function in `TAKING`. A hit reads the item first and removes it later, so two threads could get it."""
    if args and t.frames and cpython.is_instance(args[0].obj, _SOURCES):
        frame, is_shared = t.frames[-1], not (args[0].is_new or t.is_edited(args[0]))
        is_explicit = frame.current.op is Op.CALL and is_users(frame.program.code)
        if is_shared and is_explicit and has_other_threads(t):
            raise reasons.SHARED_QUEUE()


class Loops:
    """A translation reads each value once, so it would never see a loop's flag change."""

    def __init__(self, t: Trace) -> None:
        self._t = t
        self._turns: Counter[tuple[int, int]] = Counter()

    def before_jump_back(self, frame: Frame[Value]) -> None:
        """Once something that was read has changed under a loop, each of its turns is a translation of its own."""
        program, index = frame.program, frame.pc - 1
        self._turns[id(program), index] = turns = self._turns[id(program), index] + 1
        if turns & (turns - 1) == 0 and index not in program.polling_loops:
            target = program.instrs[index].target
            head = program.instrs[program.index_at[target]] if target is not None else None
            is_for = head is not None and head.op is Op.APPLY and head.arg.function is next
            if turns >= _FIRST_CHECK[is_for] and any(map(_has_changed, self._t.outside_values())):
                program.polling_loops.add(index)
        if index in program.polling_loops and turns > 1:
            raise reasons.POLLING_LOOP()


def _has_changed(value: Value) -> bool:
    """Whether the object no longer holds what the translation believes."""
    obj, parts = value.obj, value.parts
    if type(obj) is dict and isinstance(parts, mappings.Entries):
        return any(_differs(item, obj.get(key, MISSING)) for key, item in parts.values.items() if type(key) is str)
    if type(obj) in (list, deque) and isinstance(parts, sequences.Unread):
        return parts.evictable is None and len(obj) != parts.count + len(parts.appended)
    if type(obj) in (list, deque) and isinstance(parts, (list, deque)):
        return len(obj) != len(parts) or any(map(_differs, parts, list(obj)))
    if type(obj) is CellType and value.fields and (contents := value.fields.get("cell_contents")):
        return _differs(contents, obj.cell_contents)
    return False


def _differs(believed: Value | None, found: Any) -> bool:
    obj = MISSING if believed is None else believed.obj
    return obj is not found and not (type(obj) is type(found) and type(obj) in (int, float, str) and obj == found)
