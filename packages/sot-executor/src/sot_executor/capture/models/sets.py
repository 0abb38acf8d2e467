"""Sets. The order of a set depends on how it was built, so it is always read from the real set."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sot_executor.base import cpython
from sot_executor.capture.models.dicts import by_key, remover
from sot_executor.capture.polyfills import containers, opcodes
from sot_executor.capture.trace import mappings
from sot_executor.capture.trace.folding import fold, freeze
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.sequences import new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, opaque
from sot_executor.capture.vm.registry import Model, Result, methods, models

_EAGER = cpython.Types(set, frozenset, dict, list, tuple, str, range)
_OPERATORS = (
    "__and__ __or__ __sub__ __xor__ __rand__ __ror__ __rsub__ __rxor__ __eq__ __ne__ __le__ __lt__ __ge__ __gt__"
)
_ALGEBRA = "copy union intersection difference symmetric_difference issubset issuperset isdisjoint"
_IN_PLACE = "__iand__ __ior__ __isub__ __ixor__ intersection_update difference_update symmetric_difference_update"


def _is_constant(t: Trace, collection: Value) -> bool:
    return t.type_of(collection) in _EAGER and (
        type(collection.obj) in (str, range) or all(map(is_literal, collection.obj))
    )


@models(opcodes.build_set)
def build_set(t: Trace, /, *members: Value) -> Value:
    tracked = mappings.Entries(complete=True)
    for member in members:
        name = mappings.token(t, member)
        tracked.keys.setdefault(name, member)
        tracked.values[name] = mappings.PRESENT
    return t.make(opcodes.build_set, *members, parts=tracked)


@models(set)
def to_set(t: Trace, iterable: Value | None = None, /) -> Result:
    if iterable is None:
        return build_set(t)
    mappings.require_plain_keys(iterable)
    return fold(t, set, (iterable,)) if _is_constant(t, iterable) else apply(t, containers.new_set, iterable)


@models(set.add)
def add(t: Trace, members: Value, item: Value, /) -> Value:
    mappings.put(t, members, set.add, item)
    return const(None)


def _change_by_constants(t: Trace, method: Any, members: Value, others: tuple[Value, ...]) -> Value:
    tracked = mappings.read_all(t, members)
    if not all(map(is_literal, set.__iter__(members.obj))):
        raise opaque(method)
    for other in others:
        freeze(t, other)
    mappings.note_layout(members)
    result = t.edit(members, method, members, *others)
    tracked.values = dict.fromkeys(set.__iter__(members.obj), mappings.PRESENT)
    return members if result is members.obj else const(result)


@models(set.update)
def update(t: Trace, members: Value, /, *others: Value) -> Result:
    # Given a set or a dict, CPython makes room for all of it first, which can change the order.
    whole = members.is_new or any(issubclass(t.type_of(other), (set, frozenset, dict)) for other in others)
    if whole and all(map(is_literal, set.__iter__(members.obj))) and all(_is_constant(t, other) for other in others):
        return _change_by_constants(t, set.update, members, others)
    for other in others:
        mappings.require_plain_keys(other)
    return apply(t, containers.set_update, members, *others)


def _in_place(method: Any) -> Model:
    def model(t: Trace, members: Value, /, *others: Value) -> Value:
        if not all(_is_constant(t, other) for other in others):
            raise opaque(method)
        return _change_by_constants(t, method, members, others)

    return model


def _operator(method: Any) -> Model:
    def model(t: Trace, members: Value, other: Value, /) -> Value:
        is_set = issubclass(t.type_of(other), (set, frozenset))
        return fold(t, method, (members, other)) if is_set else const(NotImplemented)

    return model


def _algebra(function: Callable[..., Any]) -> Model:
    def model(t: Trace, /, *args: Value) -> Result:
        split = 0 if function is frozenset else 1
        if all(t.type_of(arg) in _EAGER for arg in args[split:]):
            return fold(t, function, args)
        return apply(
            t, containers.with_listed, t.fixed(function), new_tuple(t, args[:split]), new_tuple(t, args[split:])
        )

    return model


models.add_missing(methods(_OPERATORS, set, frozenset), _operator)
models.add_missing([frozenset, *methods(_ALGEBRA, set, frozenset)], _algebra)
models.add_missing(methods(_IN_PLACE, set), _in_place)
models.add([set.remove], remover(set.remove))
models.add([set.discard], by_key(containers.set_discard))
