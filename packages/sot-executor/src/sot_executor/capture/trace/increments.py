"""`counter += 1`, which no other thread and no signal handler can come between in the interpreter.

A hit reads before its graph and writes after it. Storing the sum would lose what others have added meanwhile, so the
effect adds to whatever it finds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from sot_executor.base import cpython
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const

OPERATORS = cpython.Types(operator.add, operator.iadd, operator.sub, operator.isub)


def note_sum(t: Trace, function: object, args: Sequence[Value], result: Value) -> None:
    """`function` is one of `OPERATORS`."""
    if all(type(value.obj) in (int, float) for value in (*args, result)):
        t.last_sum = (result, *args, function in (operator.add, operator.iadd))


def try_store(t: Trace, target: Value, add: Callable[..., None], key: Value, old: Value | None, new: Value) -> bool:
    """Replace `old` by `new` with one of the functions below, if `new` has just been computed from it by addition."""
    match t.last_sum:
        case (result, left, step, adds) if result is new and left is old and not target.is_new:
            t.edit(target, add, target, key, step, const(adds))
            return True
    return False


def add_to_item(container: Any, key: object, step: float, adds: bool) -> None:
    """For an exact dict or list."""
    if adds:
        container[key] += step
    else:
        container[key] -= step


def add_to_field(target: object, name: str, step: float, adds: bool) -> None:
    """One unpacking drives all three calls, since the interpreter could switch threads after any call of its own."""
    field, combine = cpython.class_attribute(type(target), name), operator.add if adds else operator.sub
    [_] = map(field.__set__, [target], map(combine, map(field.__get__, [target]), [step]))
