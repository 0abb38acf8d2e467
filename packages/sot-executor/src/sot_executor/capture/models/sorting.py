"""Sorting. Constants are sorted at once. Other keys are compared one pair at a time, in the order of CPython's sort."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

from sot_executor.base import reasons
from sot_executor.capture.models.objects import new_slice
from sot_executor.capture.models.sequences import set_item
from sot_executor.capture.polyfills import containers, primitives, protocols
from sot_executor.capture.recording.operands import is_tensor
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.folding import freeze
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, opaque
from sot_executor.capture.vm.registry import Result, models

_MAX_KEYS = 64  # to compare one by one, since each comparison starts the sort again
_KEY: Any = type(functools.cmp_to_key(operator.sub))


@models(primitives.arrange)
def arrange(t: Trace, positions: Value, keys: Value, reverse: Value) -> Result:
    order, is_reversed = list(positions.obj), freeze(t, reverse)
    try:
        primitives.arrange(order, freeze(t, keys), is_reversed)
    except (TypeError, ValueError):
        raise reasons.OPAQUE_OBJECT(what="a sort that fails") from None
    except reasons.Stop:
        if len(order) > _MAX_KEYS or type(is_reversed) is not bool or is_tensor(keys.obj[0]):
            raise
        return apply(t, containers.arrange_step_by_step, positions, keys, reverse)
    _store(t, positions, order)
    return const(None)


@models(primitives.go_on_sorting)
def next_comparison(t: Trace, positions: Value, keys: Value, reverse: Value, answers: Value) -> Value:
    if not answers.is_new:  # one comparison was a break, so the others would be too
        raise reasons.OPAQUE_OBJECT(what="a sort whose comparisons break the graph")
    order, given = list(positions.obj), [t.pin(answer) for answer in reversed(items(t, answers))]
    pair: list[int] = []

    def is_less(*compared: int) -> object:
        if not given:
            pair.extend(compared)
        return given.pop()

    with contextlib.suppress(IndexError):
        primitives.sort_by(order, is_less, reverse.obj)
    _store(t, positions, order)  # as it is left if the next comparison raises
    return new_tuple(t, [items(t, keys)[position] for position in pair]) if pair else const(None)


def _store(t: Trace, positions: Value, order: Sequence[int]) -> None:
    set_item(t, positions, new_slice(t, const(None)), const(tuple(order)))


@models(functools.cmp_to_key)
def new_key_function(t: Trace, compare: Value, /) -> Value:
    return fields.with_fields(t.make(functools.cmp_to_key, compare, parts=compare), obj=None)


@models(vars(_KEY)["__call__"])
def new_key(t: Trace, function: Value, obj: Value, /) -> Value:
    if function.parts is None:
        raise opaque(function.obj)
    return fields.with_fields(t.make(operator.call, function, obj, parts=function.parts), obj=obj)


@models(vars(_KEY)["__lt__"])
def compare_keys(t: Trace, left: Value, right: Value, /) -> Result:
    objects = [key.is_new and t.type_of(key) is _KEY and fields.read(t, key, "obj") for key in (left, right)]
    if not (objects[0] and objects[1]):
        raise opaque(_KEY)
    return apply(t, protocols.precedes, left.parts, objects[0], objects[1])
