"""Dicts, their subclasses in `collections`, and their views."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills import containers, opcodes, primitives
from sot_executor.capture.trace import classes, mappings
from sot_executor.capture.trace.folding import freeze
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, enter
from sot_executor.capture.vm.registry import Model, Result, consumers, methods, models

KEYS, VALUES, ITEMS = (type(getattr({}, kind)()) for kind in ("keys", "values", "items"))


class View(NamedTuple):
    """The `parts` of a view."""

    mapping: Value
    kind: str


def view_of(view: Value) -> View:
    if view.parts is None:
        raise reasons.OPAQUE_OBJECT(what="a view of a dict that was made before the call")
    parts: View = view.parts
    return parts


def _refuse_set(key: Value) -> None:
    """A set looks for one as a frozenset, where a dict raises."""
    if cpython.is_instance(key.obj, set):
        raise reasons.OPAQUE_OBJECT(what="a set as a key")


@models(opcodes.build_dict)
def build_dict(t: Trace, /, *flat: Value) -> Value:
    return mappings.new_dict(t, zip(flat[::2], flat[1::2], strict=True))


@models(opcodes.build_dict_with_keys)
def build_dict_with_keys(t: Trace, /, *values_then_keys: Value) -> Value:
    return mappings.new_dict(t, zip(items(t, values_then_keys[-1]), values_then_keys, strict=False))


@models(opcodes.merge_keywords)
def merge_keywords(t: Trace, keywords: Value, mapping: Value, callee: Value) -> Result:
    """Every `f(**kwargs)` comes here, so the usual case is spared the polyfill."""
    if t.type_of(mapping) is dict:
        pairs = list(mappings.pairs(t, mapping))
        if not any(mappings.get(t, keywords, key) for key, _ in pairs):
            for key, value in pairs:
                mappings.put(t, keywords, dict.__setitem__, key, value)
            return const(None)
    return enter(t, t.fixed(opcodes.merge_keywords), (keywords, mapping, callee), {})


@models(primitives.stored_pairs)
def stored_pairs(t: Trace, mapping: Value) -> Value:
    t.type_of(mapping)
    return new_tuple(t, [new_tuple(t, pair) for pair in mappings.pairs(t, mapping)])


@models(dict.__getitem__)
def get_item(t: Trace, mapping: Value, key: Value, /) -> Result:
    if found := mappings.get(t, mapping, key):
        return found
    if classes.lookup(t, type(mapping.obj), "__missing__"):
        return apply(t, containers.call_missing, mapping, key)
    return t.fail(dict.__getitem__, mapping, key)


@models(dict.get)
def get(t: Trace, mapping: Value, key: Value, default: Value | None = None, /) -> Value:
    return mappings.get(t, mapping, key) or default or const(None)


@models(*methods("__contains__", dict, set, frozenset))
def contains(t: Trace, container: Value, key: Value, /) -> Value:
    _refuse_set(key)
    return const(mappings.get(t, container, key) is not None)


models.add(methods("__len__", dict, set, frozenset), mappings.length)


def _set_item(method: Any) -> Model:
    def model(t: Trace, mapping: Value, key: Value, value: Value, /) -> Value:
        mappings.put(t, mapping, method, key, value)
        return const(None)

    return model


def remover(method: Any) -> Model:
    def model(t: Trace, container: Value, key: Value, /) -> Value:
        _refuse_set(key)
        mappings.remove(t, container, method, key)
        return const(None)

    return model


def _clear(method: Any) -> Model:
    def model(t: Trace, container: Value, /) -> Value:
        t.edit(container, method, container)
        container.parts = mappings.Entries(complete=True, layout=())
        return const(None)

    return model


def _view(method: Any) -> Model:
    return lambda t, mapping, /: t.make(method, mapping, parts=View(mapping, method.__name__))


models.add_missing(methods("__setitem__", dict, OrderedDict), _set_item)
models.add_missing(methods("__delitem__", dict, OrderedDict), remover)
models.add_missing(methods("clear", dict, OrderedDict, set), _clear)
models.add_missing(methods("keys values items", dict, OrderedDict), _view)
models.add(methods("__len__", KEYS, VALUES, ITEMS), lambda t, view, /: mappings.length(t, view_of(view).mapping))
models.add(methods("__contains__", KEYS), lambda t, view, key, /: contains(t, view_of(view).mapping, key))


@models(*methods("__contains__", ITEMS))
def has_pair(t: Trace, view: Value, pair: Value, /) -> Result:
    return apply(t, containers.has_pair, view_of(view).mapping, pair)


@models(OrderedDict.move_to_end)
def move_to_end(t: Trace, mapping: Value, /, key: Value, last: Value | None = None) -> Value:
    mappings.get(t, mapping, key)
    mappings.reorder(t, mapping, OrderedDict.move_to_end, key, const(freeze(t, last) if last else True))
    return const(None)


def _view_algebra(method: Any) -> Model:
    def model(t: Trace, view: Value, other: Value, /) -> Result:
        if t.type_of(other) not in cpython.Types(KEYS, set, frozenset):
            raise reasons.OPAQUE_OBJECT(what="this operation on a view of a dict")
        if method.__name__ == "__rsub__":
            return apply(t, containers.view_difference, other, view)
        if method.__name__ == "__sub__":
            mapping = view_of(view).mapping  # a set that is made of a plain dict is sized for it at once
            return apply(t, containers.view_difference, mapping if t.type_of(mapping) is dict else view, other)
        return apply(t, containers.view_as_set, const(method.__name__), view, other)

    return model


models.add_missing(methods("__eq__ __ne__ __le__ __ge__ __lt__ __gt__ __sub__ __rsub__", KEYS), _view_algebra)


def by_key(polyfill: Any) -> Model:
    """A polyfill hashes its key more often than CPython does, so it is not given one whose hash is the user's code."""

    def model(t: Trace, container: Value, key: Value, /, *more: Value) -> Result:
        _refuse_set(key)
        if t.type_of(key) not in cpython.Types(int, str):
            mappings.token(t, key)
        return apply(t, polyfill, container, key, *more)

    return model


def by_rehashing(polyfill: Any) -> Model:
    """CPython reuses the hashes that a dict or a set has stored. A polyfill computes them again."""

    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
        for arg in args:
            mappings.require_plain_keys(arg)
        return enter(t, t.fixed(polyfill), args, kwargs)

    return model


models.add([dict.setdefault], by_key(containers.dict_setdefault))
models.add([OrderedDict.setdefault], by_key(containers.ordered_setdefault))
models.add([OrderedDict.pop], by_key(containers.ordered_pop))

_pop, _update = by_key(containers.dict_pop), by_rehashing(containers.dict_update)


@models(dict.pop)
def pop(t: Trace, mapping: Value, key: Value, /, *default: Value) -> Result:
    """Wrappers take keywords out of their `kwargs` on every call, so that case is spared the polyfill."""
    if t.type_of(key) is not str or len(default) != 1:
        return _pop(t, mapping, key, *default)
    if found := mappings.get(t, mapping, key):
        mappings.remove(t, mapping, dict.__delitem__, key)
    return found or default[0]


@models(*methods("__init__ update", dict))
def update(t: Trace, mapping: Value, /, *sources: Value, **more: Value) -> Result:
    is_plain = mapping.is_new and not more and len(sources) == 1 and t.type_of(sources[0]) is dict
    if not (is_plain and all(type(key) is str for key in (*sources[0].obj, *dict.keys(mapping.obj)))):
        return _update(t, mapping, *sources, **more)
    for key, value in mappings.pairs(t, sources[0]):
        mappings.put(t, mapping, dict.__setitem__, key, value)
    return const(None)


consumers.add(methods("__init__ update", dict), True)

for _names, _owners, _polyfill in [
    ("__init__ update", (OrderedDict,), containers.ordered_update),
    ("__init__", (defaultdict,), containers.default_init),
    ("__missing__", (defaultdict,), containers.default_missing),
    ("copy", (dict,), containers.dict_copy),
    ("copy __copy__", (defaultdict,), containers.default_copy),
    ("copy", (OrderedDict,), containers.ordered_copy),
    ("__or__", (dict,), containers.dict_or),
    ("__ior__", (dict,), containers.dict_ior),
    ("fromkeys", (dict, OrderedDict), containers.dict_from_keys),
    ("popitem", (dict,), containers.dict_popitem),
    ("popitem", (OrderedDict,), containers.ordered_popitem),
    ("__eq__", (dict,), containers.dict_eq),
    ("__ne__", (dict,), containers.dict_ne),
]:
    models.add(methods(_names, *_owners), by_rehashing(_polyfill))
    consumers.add(methods(_names, *_owners), True)
models.add([dict], by_rehashing(containers.new_dict))
consumers.add([dict], True)
