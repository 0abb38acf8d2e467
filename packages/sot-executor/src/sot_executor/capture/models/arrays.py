"""NumPy. An array is an input of the graph: one that the code computes is computed again by the guards.

That is sound because any change to an array breaks the graph, so each is a pure function of the call's inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from sot_executor.base import reasons
from sot_executor.capture.models.objects import instance_check
from sot_executor.capture.models.scalars import pure
from sot_executor.capture.polyfills import tensors
from sot_executor.capture.polyfills.opcodes import build_list, build_tuple
from sot_executor.capture.recording.operands import array_operand, is_tensor
from sot_executor.capture.trace import fields, paddle_size
from sot_executor.capture.trace.folding import SLICE_PARTS, fold, source_for
from sot_executor.capture.trace.literals import NUMPY_SCALARS, is_literal_type
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.tape import Contents
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, opaque
from sot_executor.capture.vm.registry import Model, Result, methods, models, readers, substitutes
from sot_executor.graph import Size
from sot_executor.graph.ir import inputs_of
from sot_executor.graph.sizes import Symbol
from sot_guards import Call, Source

_MOST_CALLS = 500  # in one translation: beyond that, the guards would be the slow part
_MOST_ROWS = 64
_DEEPEST = 8
# Each with how many arguments may be positional, which keeps out `out`.
_FUNCTIONS = {
    1: """
        isreal ravel squeeze sort argsort nonzero flatnonzero argwhere unique hstack vstack atleast_1d atleast_2d
        column_stack dstack shape ndim hanning hamming blackman linalg.inv linalg.det
        """,
    2: """
        array asarray ascontiguousarray copy zeros ones zeros_like ones_like identity reshape transpose expand_dims
        broadcast_to concatenate stack tile flip triu tril diag dot outer matmul mean std var sum max min amax amin
        argmax argmin all any cumsum cumprod round array_equal diff count_nonzero median
        around average bincount indices isin size
        """,
    3: """
        full full_like where clip repeat roll swapaxes moveaxis take split pad linspace eye tri
        append array_split delete digitize interp logspace percentile quantile searchsorted take_along_axis
        """,
    4: "arange allclose isclose insert linalg.norm",
    8: "einsum meshgrid",
}
_METHODS = {
    1: "tolist nonzero __neg__ __pos__ __abs__ __invert__ __int__ __float__ __index__ __bool__",
    2: """
        astype copy ravel flatten squeeze argsort sum mean std var prod max min argmax argmin all any cumsum round dot
        __getitem__ __contains__
        """,
    3: "clip swapaxes repeat take diagonal",
    64: "reshape transpose item",
}
_STATISTICS = {"mean", "std", "var", "median", "average"}  # they warn of too few elements, whatever `errstate` says
_OPERATORS = " ".join(
    [
        f"__{side}{name}__"
        for name in "add sub mul truediv floordiv mod pow matmul and or xor".split()
        for side in ("", "r")
    ]
    + [f"__{name}__" for name in "lshift rshift eq ne lt le gt ge".split()]
)

for _name in ("dtype", "shape", "ndim", "size", "itemsize", "nbytes"):
    readers.add([vars(np.ndarray)[_name]], functools.partial(fields.get, name=_name))


@models(np.ndarray.__len__)
def length(t: Trace, array: Value, /) -> Value:
    sizes = items(t, fields.get(t, array, "shape"))
    return sizes[0] if sizes else t.fail(len, array)  # type: ignore[no-any-return]


class _Arguments:
    """The sources of a call's arguments, and what was seen among them."""

    def __init__(self, t: Trace) -> None:
        self.t = t
        self.foreign = False  # the result may depend on the data in an array from outside
        self.varying = False

    def source(self, value: Value, depth: int = 0) -> Source:
        t, cls = self.t, self.t.type_of(value)
        if is_tensor(value.obj):
            raise reasons.TENSOR_VALUE(name="NumPy")
        if cls is np.ndarray:
            return self._array(value)
        if cls is slice and not value.known:
            return Call(slice, tuple(self.source(fields.get(t, value, name)) for name in SLICE_PARTS))
        if (cls is tuple or cls is list or cls is paddle_size.Size) and depth < _DEEPEST:
            parts = tuple(self.source(item, depth + 1) for item in items(t, value))
            return Call(build_tuple if cls is tuple else build_list, parts)
        self.varying |= t.symbols.varies(value)
        return source_for(t, value)

    def _array(self, array: Value) -> Source:
        t = self.t
        foreign = array.source not in t.tape.own_arrays
        if (foreign and t.tape.wrote_input) or t.pin(fields.get(t, array, "dtype")).hasobject:
            raise reasons.OPAQUE_OBJECT(what="an array that may share memory with a tensor, or that holds objects")
        self.foreign |= foreign
        known = t.tape.contents.get(array.parts)
        self.varying |= known is None or bool(known.symbols)
        return array.source


@functools.cache
def _caller(function: Callable[..., Any], keywords: tuple[str, ...], serial: int) -> Callable[..., Any]:
    """One for each call in a translation, so that two equal calls stay two arrays."""

    def call(*values: Any) -> Any:
        split = len(values) - len(keywords)
        options = dict(zip(keywords, values[split:], strict=True))
        # NumPy's warning would name the wrong line, so the guard fails, and the interpreter makes the call.
        if call.__name__ in _STATISTICS and min(np.shape(values[0]), default=1) <= options.get("ddof", 0):
            raise ValueError("too few elements")
        with np.errstate(divide="raise", over="raise", invalid="raise"):
            return function(*values[:split], **options)

    call.__name__ = call.__qualname__ = getattr(function, "__name__", "call")
    return call


def compute(t: Trace, function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> Value:
    serial, arguments, values = t.tape.next_serial(), _Arguments(t), (*args, *kwargs.values())
    if "out" in kwargs or "overwrite_input" in kwargs or serial > _MOST_CALLS:
        raise opaque(function)
    caller = _caller(function, tuple(kwargs), serial)
    source = Call(caller, tuple(map(arguments.source, values)))
    try:
        result = caller(*(value.obj for value in values))
    except Exception:
        raise opaque(function) from None
    made = t.track(source, result)
    cls = t.type_of(made)
    if arguments.varying and (cls in NUMPY_SCALARS or cls in (int, float)) and made.parts is None:
        t.symbols.let_vary(made)
    elif cls is np.ndarray and made.source is source and not arguments.foreign:
        t.tape.own_arrays.add(source)
        sizes = _sizes_in(t, args[0]) if function in (np.array, np.asarray) and result.dtype.kind == "i" else None
        if not result.dtype.hasobject and (sizes is not None or not arguments.varying):
            symbols = [name for size in sizes or () for name in inputs_of(size) if isinstance(name, Symbol)]
            t.tape.contents[array_operand(t, made)] = Contents(frozenset(symbols), sizes)
    return made


def _sizes_in(t: Trace, data: Value) -> list[Size] | None:
    members: Sequence[Value] = items(t, data) if isinstance(data.obj, (list, tuple)) else [data]
    return list(map(t.symbols.size_of, members)) if all(type(member.obj) is int for member in members) else None


def _function(function: Callable[..., Any], positional: int) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        if not 0 < len(args) <= positional:
            raise opaque(function)
        return compute(t, function, *args, **kwargs)

    return model


def _operator(method: Callable[..., Any]) -> Model:
    def model(t: Trace, array: Value, other: Value, /) -> Value:
        t.type_of(other)
        return const(NotImplemented) if is_tensor(other.obj) else compute(t, method, array, other)

    return model


def _also_on_scalars(function: Callable[..., Any], positional: int) -> Model:
    """NumPy is often used as a calculator, as in `np.sqrt(width)`."""
    on_arrays = _function(function, positional)

    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
        if kwargs or not all(is_literal_type(t.type_of(arg)) for arg in args):
            return on_arrays(t, *args, **kwargs)
        return fold(t, function, args)

    return model


for _count, _names in _FUNCTIONS.items():
    _functions = [member for name in _names.split() if not isinstance(member := attrgetter(name)(np), np.ufunc)]
    models.add_missing(_functions, functools.partial(_function, positional=_count))
for _count, _names in _METHODS.items():
    models.add_missing(methods(_names, np.ndarray), functools.partial(_function, positional=_count))
models.add_missing(methods(_OPERATORS, np.ndarray), _operator)
models.add_missing(
    [member for member in vars(np).values() if isinstance(member, np.ufunc)],
    lambda ufunc: _also_on_scalars(ufunc, ufunc.nin),
)
readers.add([vars(np.ndarray)["T"]], lambda t, array: compute(t, np.transpose, array))
substitutes.add([type(np.s_).__getitem__], tensors.index_expression)


@models(np.ndarray.__iter__)
def iterate(t: Trace, array: Value, /) -> Result:
    sizes = items(t, fields.get(t, array, "shape"))
    if not sizes or t.symbols.less(_MOST_ROWS, t.symbols.size_of(sizes[0])):
        raise opaque(np.ndarray.__iter__)
    return apply(t, tensors.rows, array)


@models(np.prod)
def product(t: Trace, data: Value, /, *args: Value, **kwargs: Value) -> Result:
    model = _function(np.prod, 3) if t.type_of(data) is np.ndarray else pure(np.prod)
    return model(t, data, *args, **kwargs)


@models(np.isscalar)
def is_scalar(t: Trace, value: Value, /) -> Value:
    cls = t.type_of(value)
    if not (is_literal_type(cls) or cls in (list, tuple, np.ndarray) or hasattr(cls, "__dlpack__")):
        raise opaque(np.isscalar)
    return const(np.isscalar(value.obj))


@models(np.iscomplexobj)
def is_complex(t: Trace, value: Value, /) -> Value:
    if t.type_of(value) is not np.ndarray:
        return fold(t, np.iscomplexobj, (value,))
    return const(t.pin(fields.get(t, value, "dtype")).kind == "c")


@models(*methods("__instancecheck__", type(np.dtype)))
def is_dtype(t: Trace, cls: Value, subject: Value, /) -> Result:
    """NumPy has rules of its own only for the subclasses of `dtype`."""
    if t.pin(cls) is not np.dtype:
        raise opaque(isinstance)
    return instance_check(t, cls, subject)
