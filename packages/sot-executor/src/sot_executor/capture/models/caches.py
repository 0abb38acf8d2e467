"""The caches of `functools`. A hit is a guarded read. A miss is a graph break, since only C can add an entry."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills import protocols
from sot_executor.capture.polyfills.opcodes import build_tuple
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.folding import source_for
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import Keywords, apply, enter, opaque
from sot_executor.capture.vm.registry import Result, callers, models, substitutes
from sot_executor.graph import Poly
from sot_guards import MISSING, Call, Constant, Item, Source

_WRAPPER = type(functools.cache(len))
_DEEPEST, _MOST_ITEMS = 2, 16  # of a result that is searched for sizes


@callers(_WRAPPER)
def call_cached(t: Trace, wrapper: Value, args: list[Value], kwargs: Keywords) -> Value:
    values, names = (*args, *kwargs.values()), tuple(kwargs)
    sources = [wrapper.source, Constant(names), *(_source_of_key(t, wrapper, value) for value in values)]
    now = cpython.cached_result(wrapper.obj, names, *(value.obj for value in values))
    result = t.track(Call(cpython.cached_result, tuple(sources)), now)
    if t.is_(result, MISSING):
        raise reasons.OPAQUE_OBJECT(what="a miss in an `lru_cache`")
    t.effect(_call, wrapper, const(names), *values)  # it counts the hit, and renews the entry
    if sizes := set(_varying_ints(t, values)) - {0, 1}:
        _expect_to_vary(t, result.source, now, sizes)
    return result


def _varying_ints(t: Trace, keys: Sequence[Value]) -> Iterator[int]:
    for key in keys:
        if type(key.parts) is Poly and type(size := t.symbols.simplify(key.parts)) is Poly:
            if not t.profile.is_steady(t.symbols.source_of_size(size)):
                yield key.obj
        elif type(key.parts) is list:
            yield from _varying_ints(t, key.parts)


def _expect_to_vary(t: Trace, source: Source, obj: object, sizes: set[int], depth: int = 0) -> None:
    """What is cached by shape often holds shapes, as a plan of `einops` does."""
    if type(obj) is int and obj in sizes:
        t.profile.mark_dynamic(source)
    elif (type(obj) is tuple or type(obj) is list) and depth < _DEEPEST and len(obj) <= _MOST_ITEMS:
        for index, item in enumerate(obj):
            _expect_to_vary(t, Item(source, index), item, sizes, depth + 1)


def _source_of_key(t: Trace, wrapper: Value, key: Value) -> Source:
    if is_literal(key.obj):
        return source_for(t, key)
    if t.type_of(key) is tuple:  # as for `Union[int, str]`
        return Call(build_tuple, tuple(_source_of_key(t, wrapper, item) for item in items(t, key)))
    if key.is_new or type(mappings.token(t, key)) is not mappings.Identity:
        raise opaque(wrapper.obj)
    return key.source


def _call(function: Any, names: tuple[str, ...], *values: Any) -> Any:
    positional = len(values) - len(names)
    return function(*values[:positional], **dict(zip(names, values[positional:], strict=True)))


substitutes.add([vars(_WRAPPER)["__get__"]], protocols.bind_as_function)

if sys.version_info < (3, 12):

    @models(functools.cached_property.__get__)
    def get_without_lock(t: Trace, descriptor: Value, instance: Value, owner: Value, /) -> Result:
        """As later versions do. Taking its lock would be a break, and so would releasing it."""
        if t.type_of(descriptor) is functools.cached_property and not cpython.is_instance(instance.obj, type):
            namespace, own = fields.instance_dict(t, instance), fields.instance_dict(t, descriptor)
            name = own and mappings.get_named(t, own, "attrname")
            if namespace and name and t.type_of(name) is str:
                return apply(t, protocols.get_or_compute, descriptor, instance, name)
        return enter(t, t.fixed(functools.cached_property.__get__), (descriptor, instance, owner), {})
