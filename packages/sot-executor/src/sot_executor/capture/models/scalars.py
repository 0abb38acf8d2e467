"""Numbers, strings and other literals, and the pure functions of them."""

from __future__ import annotations

import bisect
import cmath
import math
import operator
import re
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, ClassMethodDescriptorType, GenericAlias
from typing import Any

import numpy as np

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills import functions, opcodes, primitives
from sot_executor.capture.trace import classes, fields
from sot_executor.capture.trace.folding import fold, freeze
from sot_executor.capture.trace.literals import (
    BUILTIN_LITERALS,
    LIMITS,
    LITERAL_TYPES,
    NUMPY_SCALARS,
    PADDLE_LITERALS,
    PLACES,
    is_literal_type,
)
from sot_executor.capture.trace.sequences import storage_of
from sot_executor.capture.trace.symbols import Symbols
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import C_METHODS, apply, enter
from sot_executor.capture.vm.registry import Model, Result, models, substitutes
from sot_executor.graph import Size

_ON_SIZES: dict[Any, Callable[[Symbols, Size, Size], Size | bool]] = {
    operator.add: lambda _, a, b: a + b,
    operator.sub: lambda _, a, b: a - b,
    operator.mul: lambda _, a, b: a * b,
    operator.floordiv: Symbols.floordiv,
    operator.mod: Symbols.mod,
    operator.eq: Symbols.equal,
    operator.ne: lambda symbols, a, b: not symbols.equal(a, b),
    operator.lt: Symbols.less,
    operator.gt: lambda symbols, a, b: symbols.less(b, a),
    operator.le: lambda symbols, a, b: not symbols.less(b, a),
    operator.ge: lambda symbols, a, b: not symbols.less(a, b),
}
_WITH_OFFSET_OR_LIMIT = (operator.add, operator.sub, operator.lt, operator.le, operator.gt, operator.ge)
_OPERATOR_NAMES = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor matmul".split()
_BINARY_METHODS = frozenset(
    [f"__{side}{name}__" for name in _OPERATOR_NAMES for side in ("", "r")]
    + [f"__{name}__" for name in "eq ne lt le gt ge".split()]
)
# These have models of their own, change their object, or make something that is not a literal.
_NOT_FOLDED = frozenset(
    "__new__ __init__ __setstate__ __setattr__ __delattr__ __getattribute__ __iter__ __reversed__ __reduce__ "
    "__reduce_ex__ set_place dump tofile finditer scanner join".split()
)


def compute(t: Trace, function: Callable[..., Any], left: Value, right: Value) -> Value:
    """An operator between two literals, whose types have been guarded."""
    symbols = t.symbols
    on_ints = type(left.obj) is int is type(right.obj) and function in _ON_SIZES
    fails = on_ints and not right.obj and function in (operator.floordiv, operator.mod)
    if on_ints and not fails and (symbols.varies(left) | symbols.varies(right)):
        if function in _WITH_OFFSET_OR_LIMIT:
            symbols.vary_together(left, right)
        result = _ON_SIZES[function](symbols, symbols.size_of(left), symbols.size_of(right))
        return const(result) if isinstance(result, bool) else symbols.value_of(result)
    return fold(t, function, (left, right))


def pure(function: Callable[..., Any]) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        return fold(t, function, args, kwargs)

    return model


def _pure_on_numbers(function: Callable[..., Any]) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        return fold(t, function, [_as_number(t, arg) for arg in args], kwargs)

    return model


def _as_number(t: Trace, value: Value) -> Value:
    """An int subclass, such as an IntEnum, as the int that C code sees."""
    cls = t.type_of(value)
    inherits = cpython.is_subtype(cls, int) and classes.inherits(t, cls, "__float__", int)
    return fields.plain(t, value) if inherits else value


def _literal_method(method: Any) -> Model:
    owner, name = getattr(method, "__objclass__", None), method.__name__
    declines = name in _BINARY_METHODS and (owner, name) not in _NEVER_DECLINE
    keeps_sizes = owner is int and vars(operator).get(name) in _ON_SIZES

    def model(t: Trace, receiver: Value, /, *args: Value, **kwargs: Value) -> Value:
        if owner in BUILTIN_LITERALS and name != "__format__":
            receiver = fields.plain(t, receiver)
            args = tuple(fields.plain(t, arg) for arg in args) if declines else args
        if declines and args and not is_literal_type(t.type_of(args[0])) and _defers(t, owner, args[0]):
            return const(NotImplemented)
        if keeps_sizes and len(args) == 1 and type(receiver.obj) is int is type(args[0].obj):
            return compute(t, vars(operator)[name], receiver, args[0])
        return fold(t, method, (receiver, *args), kwargs)

    return model


_NEVER_DECLINE = {(cls, f"__{name}__") for cls in (str, bytes) for name in ("add", "mul", "rmul", "mod")}


def _defers(t: Trace, owner: Any, other: Value) -> bool:
    if owner in BUILTIN_LITERALS:
        return not cpython.is_instance(other.obj, (complex, bytes, bytearray))
    protocol = classes.lookup(t, type(other.obj), "__array_ufunc__")
    return owner not in PADDLE_LITERALS and protocol is not None and t.is_(protocol, None)


def _methods_of_literals() -> Iterator[Any]:
    for cls in {base for literal in LITERAL_TYPES for base in literal.__mro__[:-1]}:
        for name, member in vars(cls).items():
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)  # noqa: PLW2901
            if name not in _NOT_FOLDED and type(member) in (*C_METHODS, ClassMethodDescriptorType, BuiltinFunctionType):
                yield member


models.add_missing(_methods_of_literals(), _literal_method)
models.add_missing(
    [
        *(
            member
            for module in (math, cmath)
            for member in vars(module).values()
            if callable(member) and member is not math.prod
        ),
        *(bin, chr, hex, oct, range),
    ],
    _pure_on_numbers,
)
models.add_missing(
    [
        *(ord, bytes, complex, opcodes.build_string, primitives.total),
        *(re.compile, re.match, re.fullmatch, re.search, re.findall, re.split, re.sub, re.escape),
        *(np.dtype, np.issubdtype, np.result_type, *NUMPY_SCALARS, *PLACES, *LIMITS),
        *(GenericAlias, *(vars(cls)["__class_getitem__"] for cls in (list, tuple, dict, set))),
    ],
    pure,
)
models.add_missing([bisect.bisect_left, bisect.bisect_right], lambda search: lambda t, /, *args: fold(t, search, args))
substitutes.add([math.prod], functions.prod)


@models(str.join)
def join(t: Trace, separator: Value, parts: Value, /) -> Result:
    if not any(t.type_of(parts) is cls for cls in (list, tuple, str)):
        return apply(t, functions.join, fields.plain(t, separator), parts)
    return fold(t, str.join, (separator, parts))


@models(primitives.matches)
def matches(t: Trace, item: Value, wanted: Value) -> Result:
    if t.type_of(item) in BUILTIN_LITERALS and t.type_of(wanted) in BUILTIN_LITERALS and item.obj == item.obj:
        return compute(t, operator.eq, item, wanted)
    return enter(t, t.fixed(primitives.matches), (item, wanted), {})


@models(primitives.index_rows)
def index_rows(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
    for arg in (*args, *kwargs.values()):
        freeze(t, arg)
    rows = t.run(primitives.index_rows, args, kwargs)
    if storage_of(type(rows)) is None:
        raise reasons.OPAQUE_OBJECT(what="so many combinations")
    return const(rows)
