"""Weak proxies and mapping proxies, a class's `__dict__` among them. Operations go to the object behind."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.models.objects import require_held
from sot_executor.capture.polyfills import primitives, proxies
from sot_executor.capture.trace import classes
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, enter, opaque
from sot_executor.capture.vm.registry import Model, Result, methods, models, readers


@models(primitives.behind)
def behind(t: Trace, proxy: Value) -> Value:
    if isinstance(proxy.parts, Value):
        return proxy.parts
    if t.type_of(proxy) is MappingProxyType:
        if t.class_writes:  # it may be a class's namespace, whose changes are not recorded as a dict's
            raise reasons.OPAQUE_OBJECT(what="a mapping proxy")
        return t.query(primitives.behind, proxy)
    referent = t.query(cpython.referent_of, proxy)
    if t.is_(referent, None):
        raise reasons.OPAQUE_OBJECT(what="a weak proxy whose object has died")
    return require_held(t, referent)


@models(MappingProxyType)
def new_mapping_proxy(t: Trace, mapping: Value, /) -> Value:
    if not cpython.is_subtype(t.type_of(mapping), dict):
        raise opaque(MappingProxyType)
    return t.make(MappingProxyType, mapping, parts=mapping)


@readers(vars(type)["__dict__"])
def class_namespace(t: Trace, cls: Value) -> Value:
    return t.make(cpython.namespace_of, cls, parts=t.pin(cls))


def _lookup(polyfill: Callable[..., Any], answer: Callable[..., Value | None]) -> Model:
    """`answer` is for a class's namespace. It takes what the class has under the name, and the other arguments."""

    def model(t: Trace, proxy: Value, name: Value, /, *rest: Value) -> Result:
        if not cpython.is_instance(proxy.parts, type) or t.type_of(name) is not str:
            return apply(t, polyfill, proxy, name, *rest)
        if len(rest) > (polyfill is proxies.get):
            raise opaque(proxy.obj)
        found = classes.lookup_among(t, (proxy.parts,), t.pin(name))
        return answer(found, *rest) or t.fail(MappingProxyType.__getitem__, proxy, name)

    return model


for _name, _model in {
    "__contains__": _lookup(proxies.contains, lambda found: const(found is not None)),
    "__getitem__": _lookup(proxies.item, lambda found: found),
    "get": _lookup(proxies.get, lambda found, default=None: found or default or const(None)),
}.items():
    models.add(methods(_name, MappingProxyType), _model)


def _followed(polyfill: Callable[..., Any]) -> Model:
    """A model that enters a polyfill. As a substitute, it would refuse a weak proxy, which has `__next__`."""
    return lambda t, /, *args, **kwargs: enter(t, t.fixed(polyfill), args, kwargs)


_POLYFILLS: dict[str, Callable[..., Any]] = {
    "__getattribute__": proxies.attribute,
    "__call__": proxies.call,
    "__bool__": proxies.truth,
    "__len__": proxies.length,
    "__iter__": proxies.iterate,
    "keys": proxies.keys,
    "values": proxies.values,
    "items": proxies.items,
}
for _name, _polyfill in _POLYFILLS.items():
    _owners: Any = weakref.ProxyTypes if _name == "__getattribute__" else (*weakref.ProxyTypes, MappingProxyType)
    models.add(methods(_name, *_owners), _followed(_polyfill))
