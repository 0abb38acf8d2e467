"""Constant folding of pure C functions. If an argument is symbolic, the guards call the function on each hit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, GenericAlias, UnionType
from typing import Any

import paddle

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills.opcodes import build_list, build_tuple
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.literals import LITERAL_TYPES, NUMPY_SCALARS, is_literal, is_literal_type
from sot_executor.capture.trace.paddle_size import Size
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.symbols import MAX_DEPTH
from sot_executor.capture.trace.trace import NO_KEYWORDS, Trace
from sot_executor.capture.trace.value import Value, const
from sot_guards import Call, Source

SLICE_PARTS = ("start", "stop", "step")
_BUILDERS = {tuple: build_tuple, list: build_list, Size: build_list}
_PINNED = cpython.Types(type, type(paddle.dtype), BuiltinFunctionType, GenericAlias, UnionType)
_PINNED_WHOLE = (LITERAL_TYPES | _PINNED).ids


def freeze(t: Trace, value: Value, path: tuple[Value, ...] = ()) -> Any:
    """Guard all of a value that is built of constants, and return it. Anything else breaks the graph."""
    cls = type(value.obj)
    if id(cls) in _PINNED_WHOLE:
        return value.obj if value.known else t.pin(value)
    if value.known and is_literal(value.obj):
        return value.obj
    t.type_of(value)
    if value in path or type(cls) is not type:
        raise reasons.OPAQUE_OBJECT(what=f"this use of a {cpython.name_of(cls)}")
    if cls in _BUILDERS:
        parts = items(t, value)
    elif cls in (dict, set, frozenset):
        parts = mappings.undetermined_parts(t, value)
        mappings.pin_layout(t, value)
    elif cls is slice:
        parts = [fields.get(t, value, name) for name in SLICE_PARTS]
    else:
        raise reasons.OPAQUE_OBJECT(what=f"this use of a {cpython.name_of(cls)}")
    for part in parts:
        if not (part.known and type(part.obj) is str):
            freeze(t, part, (*path, value))
    return value.obj


def fold(
    t: Trace, function: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value] = NO_KEYWORDS
) -> Value:
    unknown = [] if kwargs else [arg for arg in args if not arg.known]
    varying = unknown and [leaf for arg in unknown for leaf in _leaves(t, arg) if t.symbols.varies(leaf)]
    if varying and (depth := 1 + max(map(t.symbols.depth_of, varying))) <= MAX_DEPTH:
        source = Call(function, tuple(source_for(t, arg) for arg in args))
        try:
            result = function(*(arg.obj for arg in args))
        except Exception:
            result = None  # it is raised again below, with the values that cause it guarded
        if type(result) in (int, float, str, bool):
            return t.symbols.derived(source, result, depth)
        if type(result) in NUMPY_SCALARS:
            t.type_of(scalar := t.track(source, result))
            t.symbols.let_vary(scalar, depth)
            return scalar
    for arg in (*args, *kwargs.values()):
        freeze(t, arg)
    result = t.run(function, args, kwargs)
    if is_literal_type(type(result)):
        return const(result)
    same = next((arg for arg in args if arg.obj is result), None)
    if same is None and is_literal(result):
        return const(result)
    return same or adopt(t, Value(result, t.statement(function, args, kwargs)))


def source_for(t: Trace, value: Value) -> Source:
    """A source that gives an equal value on a hit, without fixing the parts that vary."""
    if t.symbols.varies(value):
        return t.symbols.source_of(value)
    cls = t.type_of(value)
    if cls is tuple or cls is list or cls is Size:
        source = Call(_BUILDERS[cls], tuple(source_for(t, item) for item in items(t, value)))
        return Call(cls, (source,)) if cls is Size else source
    freeze(t, value)
    if value.is_new:
        raise reasons.OPAQUE_OBJECT(what=f"this use of a new {cpython.name_of(cls)}")
    return t.symbols.source_of(value)


def adopt(t: Trace, value: Value) -> Value:
    """Track the contents of a new object that a pure function made from constants."""
    obj, cls = value.obj, type(value.obj)

    def part(key: Any, item: Any) -> Value:
        if is_literal(item):
            return const(item)
        return adopt(t, t.member(value, item, cls.__getitem__, const(key)))

    if cls in _BUILDERS:
        value.parts = [part(index, item) for index, item in enumerate(obj)]
    elif cls in (dict, set) and all(map(is_literal, obj)):
        mappings.entries(value).values.update({k: part(k, obj[k]) if cls is dict else mappings.PRESENT for k in obj})
    elif cpython.is_instance(obj, type):
        return t.fixed(obj)
    elif cls in _PINNED or cls is slice:
        return const(obj)
    else:
        raise reasons.OPAQUE_OBJECT(what=f"a new {cpython.name_of(cls)}")
    return value


def _leaves(t: Trace, value: Value) -> list[Value]:
    cls = type(value.obj)
    if not value.known and (cls is tuple or cls is list or cls is Size):
        return list(items(t, value))
    return [value]
