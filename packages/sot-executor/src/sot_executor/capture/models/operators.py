"""Operators: which special method runs, and in what order."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from types import WrapperDescriptorType
from typing import Any, TypeAlias

from sot_executor.base import cpython, reasons
from sot_executor.capture.models import descriptors
from sot_executor.capture.models.scalars import compute
from sot_executor.capture.polyfills import functions, protocols
from sot_executor.capture.trace import classes, fields
from sot_executor.capture.trace.folding import fold
from sot_executor.capture.trace.literals import SINGLETONS, is_literal_type
from sot_executor.capture.trace.sequences import new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const, of_bool
from sot_executor.capture.vm.calls import apply, call, call_method
from sot_executor.capture.vm.registry import Model, Result, methods, models, substitutes
from sot_guards import MISSING, Distinct

Attempt: TypeAlias = tuple[Value, Value, Value]  # a method, its receiver, and the other operand

_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "matmul": "@",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "lshift": "<<",
    "rshift": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_COMPARISONS = {
    "eq": ("eq", "=="),
    "ne": ("ne", "!="),
    "lt": ("gt", "<"),
    "le": ("ge", "<="),
    "gt": ("lt", ">"),
    "ge": ("le", ">="),
}
# CPython turns to these only after every numeric method has declined.
_SEQUENCE_METHODS = frozenset(
    map(id, methods("__add__ __iadd__ __mul__ __rmul__ __imul__", list, tuple, str, bytes, deque))
)
_NO_REPETITION = const(MISSING)


def _attempt(t: Trace, receiver: Value, name: str, operand: Value) -> list[Attempt]:
    method = classes.lookup(t, type(receiver.obj), name)
    if method is None:
        return []
    kind = t.type_of(method)
    if (kind is property or not cpython.is_immutable(kind)) and classes.lookup(t, kind, "__get__"):
        raise reasons.OPAQUE_OBJECT(what=f"a {name} that is a descriptor")  # CPython ignores some of their errors
    return [(method, receiver, operand)]


def _can_repeat(t: Trace, attempt: Attempt) -> bool:
    method, _, times = attempt
    return id(method.obj) not in _SEQUENCE_METHODS or classes.lookup(t, type(times.obj), "__index__") is not None


def _try_in_turn(t: Trace, attempts: list[Attempt], left: Value, right: Value, symbol: str) -> Result:
    for position, (method, receiver, operand) in enumerate(attempts):
        result = None if method is _NO_REPETITION else call_method(t, method, receiver, [operand])
        if not isinstance(result, Value):
            attempts = attempts[position:]  # Python code runs, and may decline in its turn
            break
        if not t.is_(result, NotImplemented):
            return result
    else:
        if symbol in ("==", "!="):
            return const(identical(t, left, right) == (symbol == "=="))
        attempts = []
    remaining = new_tuple(t, [new_tuple(t, attempt) for attempt in attempts])
    return apply(t, protocols.first_implemented, remaining, left, right, const(symbol))


def _right_goes_first(t: Trace, left: Value, right: Value) -> bool:
    return type(left.obj) is not type(right.obj) and classes.is_subclass(t, type(right.obj), type(left.obj))


def _arithmetic(name: str, plain: Callable[..., Any], symbol: str, in_place: bool = False) -> Model:
    def model(t: Trace, left: Value, right: Value, /) -> Result:
        if is_literal_type(t.type_of(left)) & is_literal_type(t.type_of(right)):
            fits = not in_place or type(left.obj) is type(right.obj)  # or the error would name the wrong operator
            return compute(t, plain if fits else vars(operator)[f"__i{name}__"], left, right)
        attempts = _attempt(t, left, f"__{name}__", right)
        if type(left.obj) is not type(right.obj):
            reflected = _attempt(t, right, f"__r{name}__", left)
            inherited = cpython.class_attribute(type(left.obj), f"__r{name}__")
            overrides = reflected and _right_goes_first(t, left, right) and reflected[0][0].obj is not inherited
            attempts = reflected + attempts if overrides else attempts + reflected
        if in_place:
            attempts = _attempt(t, left, f"__i{name}__", right) + attempts
        attempts.sort(key=lambda attempt: id(attempt[0].obj) in _SEQUENCE_METHODS)
        if name == "mul":
            attempts = [each if _can_repeat(t, each) else (_NO_REPETITION, *each[1:]) for each in attempts]
        return _try_in_turn(t, attempts, left, right, symbol)

    return model


def _comparison(name: str, reflected_name: str, symbol: str) -> Model:
    def model(t: Trace, left: Value, right: Value, /) -> Result:
        if is_literal_type(t.type_of(left)) & is_literal_type(t.type_of(right)):
            return compute(t, vars(operator)[name], left, right)
        direct, reflected = _attempt(t, left, f"__{name}__", right), _attempt(t, right, f"__{reflected_name}__", left)
        attempts = reflected + direct if _right_goes_first(t, left, right) else direct + reflected
        return _try_in_turn(t, attempts, left, right, symbol)

    return model


for _name, _symbol in _ARITHMETIC.items():
    _plain = vars(operator)[f"__{_name}__"]
    models.add([_plain], _arithmetic(_name, _plain, "** or pow()" if _name == "pow" else _symbol))
    models.add([vars(operator)[f"__i{_name}__"]], _arithmetic(_name, _plain, f"{_symbol}=", in_place=True))
for _name, _spelling in _COMPARISONS.items():
    models.add([vars(operator)[_name]], _comparison(_name, *_spelling))
_divmod = _arithmetic("divmod", divmod, "divmod()")


@models(divmod)
def divide_with_remainder(t: Trace, left: Value, right: Value, /) -> Result:
    if t.type_of(left) is int is t.type_of(right) and right.obj:
        return apply(t, functions.divide_with_remainder, left, right)  # which keeps sizes symbolic
    return _divmod(t, left, right)


@models(pow)
def power(t: Trace, base: Value, exp: Value, mod: Value | None = None) -> Result:
    return apply(t, operator.pow, base, exp) if mod is None else fold(t, pow, (base, exp, mod))


def _unary(function: Callable[..., Any], name: str) -> Model:
    def model(t: Trace, operand: Value, /, *more: Value) -> Result:
        cls = t.type_of(operand)
        if cls is int and function is operator.neg:
            return compute(t, operator.sub, const(0), operand)
        if cls is bool and function is operator.invert:
            raise reasons.OPAQUE_OBJECT(what="`~` on a bool, which warns")
        if is_literal_type(cls):
            return fold(t, function, (operand, *more))
        if more and (function is not round or len(more) > 1):
            t.fail(function, operand, *more)
        more = tuple(digits for digits in more if not t.is_(digits, None))
        method = classes.lookup(t, cls, name) or t.fail(function, operand)
        return call_method(t, method, operand, more)

    return model


_UNARY: dict[Any, str] = {
    operator.neg: "__neg__",
    operator.pos: "__pos__",
    operator.invert: "__invert__",
    operator.abs: "__abs__",
    abs: "__abs__",
    round: "__round__",
}
models.add_missing(_UNARY, lambda function: _unary(function, _UNARY[function]))


def identical(t: Trace, left: Value, right: Value) -> bool:
    if left is right:
        return True
    for one, other in ((left, right), (right, left)):
        if one.known and (
            type(one.obj) in SINGLETONS or not (is_literal_type(type(one.obj)) or type(one.obj) is tuple)
        ):
            return t.is_(other, one.obj)
    if left.is_new or right.is_new:
        return left.obj is right.obj
    cls = t.type_of(left)
    if cls is not t.type_of(right):
        return False
    if is_literal_type(cls) or cls is tuple:
        return bool(t.pin(t.query(operator.is_, left, right)))
    t.assume(Distinct((left.source,), (right.source,)))
    return False


@models(operator.is_)
def is_(t: Trace, left: Value, right: Value, /) -> Value:
    return of_bool(identical(t, left, right))


@models(operator.is_not)
def is_not(t: Trace, left: Value, right: Value, /) -> Value:
    return of_bool(not identical(t, left, right))


@models(vars(object)["__eq__"])
def object_eq(t: Trace, left: Value, right: Value, /) -> Value:
    return const(identical(t, left, right) or NotImplemented)


@models(*methods("__lt__ __le__ __gt__ __ge__", object, dict))
def unordered(t: Trace, left: Value, right: Value, /) -> Value:
    return const(NotImplemented)


substitutes.add([vars(object)["__ne__"]], protocols.not_equal)


@models(operator.truth)
def truth(t: Trace, value: Value, /) -> Result:
    cls = t.type_of(value)
    if cls is bool:
        return of_bool(t.pin(value))
    if fields.is_known_to_be_true(value):
        return const(True)
    if cls is int:
        return compute(t, operator.ne, value, const(0))
    if value.obj is NotImplemented:
        raise reasons.OPAQUE_OBJECT(what="the truth of NotImplemented, which warns")
    if is_literal_type(cls):
        return fold(t, bool, (value,))
    if method := classes.lookup(t, cls, "__bool__"):
        if type(method.obj) is WrapperDescriptorType or models.get(method.obj):
            return call(t, method, [value])
        if t.is_(method, None):
            t.fail(bool, value)
        return apply(t, protocols.checked, t.fixed(bool), value, const("__bool__"), t.fixed(bool))
    if classes.lookup(t, cls, "__len__") is None:
        return const(True)
    count = length(t, value)
    return (
        compute(t, operator.gt, count, const(0)) if isinstance(count, Value) else apply(t, protocols.has_items, value)
    )


@models(operator.not_)
def negation(t: Trace, value: Value, /) -> Result:
    return of_bool(not t.pin(value)) if t.type_of(value) is bool else apply(t, protocols.negation, value)


@models(len)
def length(t: Trace, value: Value, /) -> Result:
    method = classes.lookup(t, t.type_of(value), "__len__") or t.fail(len, value)
    return call(t, method, [value]) if type(method.obj) is WrapperDescriptorType else apply(t, protocols.length, value)


@models(operator.contains)
def contains(t: Trace, container: Value, item: Value, /) -> Result:
    method = classes.lookup(t, t.type_of(container), "__contains__")
    if method is None:
        return apply(t, protocols.search, container, item)
    if t.is_(method, None):
        t.fail(operator.contains, container, item)
    if models.get(method.obj) or substitutes.get(method.obj):
        return call_method(t, method, container, [item])
    return apply(t, protocols.ask, container, const("__contains__"), item)


@models(operator.getitem)
def get_item(t: Trace, container: Value, key: Value, /) -> Result:
    if method := classes.lookup(t, t.type_of(container), "__getitem__"):
        return call_method(t, method, container, [key])
    if not cpython.is_instance(container.obj, type):
        t.fail(operator.getitem, container, key)
    generic = classes.lookup(t, t.pin(container), "__class_getitem__")
    bound = generic and descriptors.bind(t, generic, None, container)
    if not isinstance(bound, Value):
        raise reasons.OPAQUE_OBJECT(what="a subscript of this class")
    return call(t, bound, [key])


def _item_change(function: Callable[..., None], name: str) -> Model:
    def model(t: Trace, container: Value, key: Value, /, *value: Value) -> Result:
        method = classes.lookup(t, t.type_of(container), name) or t.fail(function, container, key, *value)
        return descriptors.call_for_effect(t, method, container, key, *value)

    return model


models.add([operator.setitem], _item_change(operator.setitem, "__setitem__"))
models.add([operator.delitem], _item_change(operator.delitem, "__delitem__"))


@models(operator.call)
def call_operator(t: Trace, callee: Value, /, *args: Value, **kwargs: Value) -> Result:
    return call(t, callee, args, kwargs)
