"""Making objects, and asking what they are."""

from __future__ import annotations

import abc
import builtins
import collections
import copyreg
import functools
import operator
import weakref
from types import MethodType, SimpleNamespace, UnionType
from typing import Any

from paddle.base import core

from sot_executor.base import cpython, reasons
from sot_executor.capture.models import descriptors
from sot_executor.capture.polyfills import containers, primitives, protocols
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.folding import SLICE_PARTS, fold, freeze
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const, of_bool
from sot_executor.capture.vm import lifetimes
from sot_executor.capture.vm.calls import apply, call, opaque
from sot_executor.capture.vm.registry import Model, Result, methods, models, substitutes
from sot_guards import Argument

_EXCEPTIONS = [cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, BaseException)]
# These exceptions parse their arguments into fields of their own.
_PARSING_EXCEPTIONS = (OSError, SyntaxError, ImportError, UnicodeError, SystemExit, BaseExceptionGroup)
_PROXIES = cpython.Types(*weakref.ProxyTypes)
_INSTANCE_CHECKS = {isinstance: "__instancecheck__", issubclass: "__subclasscheck__"}


@models(type)
def type_of(t: Trace, value: Value, /) -> Value:
    return t.class_of(value)


@models(vars(type)["__call__"])
def instantiate(t: Trace, cls: Value, /, *args: Value, **kwargs: Value) -> Result:
    constructor = classes.lookup(t, t.pin(cls), "__new__")
    assert constructor is not None
    in_c = type(constructor.obj) is not staticmethod
    if in_c and not models.get(constructor.obj):
        raise opaque(cls.obj)
    if classes.lookup(t, cls.obj, "__del__"):
        raise reasons.OPAQUE_OBJECT(what=f"when the finaliser of a {cpython.name_of(cls.obj)} runs")
    return call(t, t.fixed(protocols.instantiate), [cls, constructor if in_c else const(None), *args], kwargs)


def allocate(t: Trace, constructor: Any, cls: Value, *args: Value, parts: Any = None) -> Value:
    if not cpython.is_instance(t.pin(cls), type) or classes.lookup(t, cls.obj, "__del__"):
        raise opaque(constructor)
    return t.make(constructor, cls, *args, parts=parts)


@models(object.__new__)
def new_object(t: Trace, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
    if args or kwargs:
        t.pin(cls)
        if classes.inherits(t, cls.obj, "__init__", object) or not classes.inherits(t, cls.obj, "__new__", object):
            t.fail(object.__new__, cls, *args, **kwargs)
    return allocate(t, object.__new__, cls)


@models(vars(object)["__init__"])
def init_object(t: Trace, obj: Value, /, *args: Value, **kwargs: Value) -> Value:
    if args or kwargs:
        for name in ("__init__", "__new__"):
            classes.inherits(t, type(obj.obj), name, object)
        t.run(object.__init__, (obj, *args), kwargs)
    return const(None)


def _new_empty(constructor: Any) -> Model:
    def model(t: Trace, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
        return allocate(t, constructor, cls, parts=[] if constructor is list.__new__ else None)

    return model


models.add_missing(
    [cls.__new__ for cls in (list, dict, set, collections.OrderedDict, collections.defaultdict, SimpleNamespace)],
    _new_empty,
)
substitutes.add([vars(SimpleNamespace)["__init__"]], containers.namespace_init)


def _new_scalar(base: type) -> Model:
    def model(t: Trace, cls: Value, value: Value, /) -> Value:
        if t.type_of(value) is not base:
            value = fold(t, base, (value,))
        return value if t.pin(cls) is base else fields.with_plain(allocate(t, base.__new__, cls, value), value)

    return model


for _base in (int, float, str):
    models.add([_base.__new__], _new_scalar(_base))


def _keep_arguments(t: Trace, error: Value, args: tuple[Value, ...]) -> Value:
    if cpython.is_instance(error.obj, StopIteration):
        fields.with_fields(error, value=args[0] if args else const(None))
    return fields.with_fields(error, args=new_tuple(t, args))


def _new_exception(constructor: Any) -> Model:
    def model(t: Trace, cls: Value, /, *args: Value, **kwargs: Value) -> Value:
        if cpython.is_instance(t.pin(cls), type) and issubclass(cls.obj, _PARSING_EXCEPTIONS):
            for arg in args:
                freeze(t, arg)
            return allocate(t, constructor, cls, *args)
        return _keep_arguments(t, allocate(t, constructor, cls, *args), args)

    return model


def _init_exception(initialiser: Any) -> Model:
    def model(t: Trace, error: Value, /, *args: Value) -> Value:
        parses = cpython.is_instance(error.obj, _PARSING_EXCEPTIONS)
        if not error.is_new:
            raise opaque(initialiser)
        for arg in args if parses else ():
            freeze(t, arg)
        t.edit(error, initialiser, error, *args)
        if not parses:
            _keep_arguments(t, error, args)
        return const(None)

    return model


models.add_missing([cls.__new__ for cls in _EXCEPTIONS], _new_exception)
models.add_missing(methods("__init__", *_EXCEPTIONS), _init_exception)


@models(BaseException.with_traceback)
def with_traceback(t: Trace, error: Value, traceback: Value, /) -> Value:
    t.type_of(traceback)
    t.edit(error, BaseException.with_traceback, error, traceback)
    return fields.with_fields(error, __traceback__=traceback)


@models(slice)
def new_slice(t: Trace, first: Value, /, *rest: Value) -> Value:
    none = const(None)
    parts = (first, *rest, none)[:3] if rest else (none, first, none)
    return fields.with_fields(t.make(slice, first, *rest), **dict(zip(SLICE_PARTS, parts, strict=True)))


models.add([slice.indices], lambda t, where, count, /: fold(t, slice.indices, (where, count)))


@models(MethodType)
def new_method(t: Trace, function: Value, receiver: Value, /) -> Value:
    t.type_of(function), t.type_of(receiver)
    return descriptors.method(t, function, receiver)


@models(functools.partial)
def new_partial(t: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    keywords = [(const(name), value) for name, value in kwargs.items()]
    if cpython.is_instance(function.obj, functools.partial):
        if t.type_of(function) is not functools.partial or t.pin(t.query(_has_attributes, function)):
            raise opaque(functools.partial)
        args = (*items(t, fields.get(t, function, "args")), *args)
        keywords = [*mappings.pairs(t, fields.get(t, function, "keywords")), *keywords]
        function = fields.get(t, function, "func")
    t.type_of(function)
    named = {t.pin(key): value for key, value in keywords}
    partial = Value(
        t.run(functools.partial, (function, *args), named), t.statement(functools.partial, (function, *args), named)
    )
    own_keywords = t.member(partial, partial.obj.keywords, getattr, const("keywords"))
    mappings.entries(own_keywords).values.update(named)
    return fields.with_fields(partial, func=function, args=new_tuple(t, args), keywords=own_keywords)


def _has_attributes(partial: functools.partial[Any]) -> bool:
    return bool(partial.__reduce__()[2][3])


substitutes.add([vars(functools.partial)["__call__"]], protocols.call_partial)
substitutes.add([vars(staticmethod)["__call__"]], protocols.call_wrapped)


def _new_getter(cls: type) -> Model:
    def model(t: Trace, /, *keys: Value) -> Value:
        return t.make(cls, *[const(freeze(t, key)) for key in keys], parts=new_tuple(t, keys))

    return model


def _call_getter(polyfill: Any) -> Model:
    def model(t: Trace, getter: Value, obj: Value, /) -> Result:
        return apply(t, polyfill, getter.parts or t.query(_keys_of_getter, getter), obj)

    return model


def _keys_of_getter(getter: Any) -> tuple[Any, ...]:
    return tuple(getter.__reduce__()[1])


for _cls, _polyfill in {
    operator.itemgetter: protocols.get_items,
    operator.attrgetter: protocols.get_attributes,
}.items():
    models.add([_cls], _new_getter(_cls))
    models.add([vars(_cls)["__call__"]], _call_getter(_polyfill))


@models(weakref.ref)
def new_weak_reference(t: Trace, referent: Value, /) -> Value:
    t.type_of(referent)
    return t.make(weakref.ref, referent, parts=weakref.ref(referent))


@models(vars(weakref.ref)["__call__"])
def dereference(t: Trace, reference: Value, /) -> Value:
    referent = (reference.parts() or const(None)) if reference.is_new else t.query(weakref.ref.__call__, reference)
    return require_held(t, referent)


def require_held(t: Trace, referent: Value) -> Value:
    if isinstance(referent.origin, Argument) and not lifetimes.is_held(t, referent):
        raise reasons.OPAQUE_OBJECT(what="whether an object that has been dropped is still alive")
    return referent


@models(vars(object)["__reduce_ex__"])
def reduce_object(t: Trace, obj: Value, protocol: Value, /) -> Result:
    cls = type(obj.obj)
    plain = (
        t.type_of(protocol) is int
        and t.pin(protocol) >= 2
        and all(classes.inherits(t, cls, name, object) for name in ("__reduce__", "__getstate__", "__new__"))
        and not any(classes.lookup(t, cls, name) for name in ("__getnewargs__", "__getnewargs_ex__", "__slots__"))
    )
    slots = classes.lookup(t, cls, "__slotnames__")  # where `copyreg` remembers them
    if not plain or not cpython.dict_offset_of(cls) or (slots and freeze(t, slots)):
        raise opaque(object.__reduce_ex__)
    return apply(t, protocols.reduce_plain_object, obj, t.fixed(copyreg.__newobj__))  # type: ignore[attr-defined]


@models(callable)
def is_callable(t: Trace, value: Value, /) -> Value:
    return const(classes.lookup(t, t.type_of(value), "__call__") is not None)


@models(primitives.has_type)
def has_type(t: Trace, value: Value, cls: Value) -> Value:
    return of_bool(classes.is_subclass(t, t.type_of(value), t.pin(cls)))


@models(primitives.type_name)
def type_name(t: Trace, value: Value) -> Value:
    t.pin(fields.get(t, t.class_of(value), "__name__"))
    return const(primitives.type_name(value.obj))


@models(primitives.convert_result)
def convert_result(t: Trace, /, *args: Value) -> Value:
    raise reasons.OPAQUE_OBJECT(what="a special method that returns another type than it should")


@models(primitives.refuse)
def refuse(t: Trace, function: Value, /, *args: Value) -> Value:
    t.fail(operator.call, function, *args)


def _check(t: Trace, function: Any, subject: Value, wanted: Value) -> Result:
    """`isinstance` or `issubclass`."""
    kind = t.type_of(wanted)
    if kind is UnionType:
        wanted, kind = fields.get(t, wanted, "__args__"), tuple
    if kind is tuple:
        for option in items(t, wanted):
            answer = _check(t, function, subject, option)
            if not isinstance(answer, Value):
                return apply(t, protocols.check_each, t.fixed(function), subject, wanted)
            if answer.obj:
                return answer
        return const(False)
    if function is isinstance and wanted.obj is t.type_of(subject):
        t.pin(wanted)
        return const(True)
    name = _INSTANCE_CHECKS[function]
    if kind is type and function is isinstance:
        return instance_check(t, wanted, subject)
    method = classes.lookup(t, kind, name)
    if method is None:
        raise opaque(function)  # anything that has `__bases__` passes for a class
    return (
        call(t, method, [wanted, subject])
        if models.get(method.obj)
        else apply(t, protocols.ask, wanted, const(name), subject)
    )


models.add([isinstance], lambda t, subject, wanted, /: _check(t, isinstance, subject, wanted))
models.add([issubclass], lambda t, subject, wanted, /: _check(t, issubclass, subject, wanted))


def _reports_its_type(t: Trace, value: Value) -> bool:
    """Whether `value.__class__` is certain to be its type."""
    cls = t.type_of(value)
    getter = classes.lookup(t, cls, "__getattribute__")
    assert getter is not None
    in_c = t.type_of(getter) is type(object.__getattribute__) and cls not in _PROXIES
    return in_c and classes.inherits(t, cls, "__class__", object)


@models(vars(type)["__instancecheck__"], *methods("__instancecheck__", type(core.Place)))
def instance_check(t: Trace, cls: Value, subject: Value, /) -> Result:
    if classes.is_subclass(t, t.type_of(subject), t.pin(cls)):
        return const(True)
    return (
        const(False)
        if _reports_its_type(t, subject)
        else apply(t, protocols.is_instance_by_class_attribute, subject, cls)
    )


@models(vars(type)["__subclasscheck__"])
def subclass_check(t: Trace, cls: Value, subject: Value, /) -> Value:
    if not cpython.is_subtype(t.type_of(subject), type):
        raise opaque(issubclass)
    return const(classes.is_subclass(t, t.pin(subject), t.pin(cls)))


@models(abc.ABCMeta.__instancecheck__)
def abstract_instance_check(t: Trace, cls: Value, subject: Value, /) -> Result:
    if not _reports_its_type(t, subject):
        return apply(t, protocols.is_abstract_instance, subject, cls)
    return abstract_subclass_check(t, cls, t.class_of(subject))


@models(abc.ABCMeta.__subclasscheck__)
def abstract_subclass_check(t: Trace, cls: Value, subject: Value, /) -> Value:
    if not cpython.is_subtype(t.type_of(subject), type) or not classes.inherits(
        t, t.type_of(cls), "__subclasscheck__", abc.ABCMeta
    ):
        raise opaque(issubclass)
    t.pin(cls)
    t.pin(subject)
    answer = t.run(abc.ABCMeta.__subclasscheck__, (cls, subject))
    if answer or subject.is_new:
        return const(answer)  # `abc` caches a yes for ever, and a new class cannot have been registered
    return const(t.pin(t.query(abc.ABCMeta.__subclasscheck__, cls, subject)))
