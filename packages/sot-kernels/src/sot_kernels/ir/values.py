"""Values, and the functions that build one primitive each, with NumPy's broadcasting."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from sot_kernels.ir.primitives import DTYPES, PRIMITIVES, Conditions, Span, Type, require
from sot_kernels.ir.sizes import Dim, Shape, Size, memoized, volume

# What new values are built for, in the host's terms. It changes no result: a profile names kernels by it.
ORIGIN: ContextVar[Hashable] = ContextVar("sot_kernels.origin", default=None)


@dataclass(eq=False, slots=True, repr=False)  # not frozen, which would triple the cost of making one
class Value:
    """An immutable tensor: a primitive applied to older values. `==` is identity; see `equal`."""

    op: str
    operands: tuple[Value, ...]
    attrs: tuple[Any, ...]
    type: Type
    serial: int = field(default_factory=itertools.count().__next__)
    origin: Hashable = field(default_factory=ORIGIN.get)

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def size(self) -> Size:
        return volume(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * DTYPES[self.dtype].itemsize

    @property
    def is_float(self) -> bool:
        return DTYPES[self.dtype].kind == "f"

    def __repr__(self) -> str:
        return f"<{self.op}: {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return apply("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return apply("shr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __matmul__(self, other: Value) -> Value:
        return matmul(self, other)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no data while a program is being built: use where()")

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Value | Dim | float


def make(op: str, operands: Sequence[Value], *attrs: object) -> Value:
    return Value(op, tuple(operands), attrs, inferred(op, attrs, *[operand.type for operand in operands])[0])


def inferred(op: str, attrs: tuple[Any, ...], *operands: Type) -> tuple[Type, Conditions]:
    """The type of a primitive's result, and what its rule asks of sizes."""
    return (_inferred.__wrapped__ if op == "data" else _inferred)(op, attrs, operands)  # which must not be kept alive


@memoized
def _inferred(op: str, attrs: tuple[Any, ...], operands: tuple[Type, ...]) -> tuple[Type, Conditions]:
    result = PRIMITIVES[op].infer(conditions := Conditions(), operands, *attrs)
    require(result.dtype in DTYPES, f"the dtype {result.dtype} is not supported")
    require(all(isinstance(n, Dim) or n > 0 for n in result.shape), f"the shape {result.shape} has no elements")
    return result, conditions


def param(dtype: str, shape: Iterable[Size]) -> Value:
    """A dense, row-major tensor that is given to the program."""
    return make("param", (), dtype, tuple(shape))


def const(number: float, dtype: str, shape: Iterable[Size] = ()) -> Value:
    require(dtype in DTYPES, f"the dtype {dtype} is not supported")
    with np.errstate(all="ignore"):  # kept as bits, so that NaN equals itself and -0.0 differs from 0.0
        return make("const", (), dtype, tuple(shape), np.array(number).astype(dtype).tobytes())


def iota(length: Size, start: Size = 0) -> Value:
    return make("iota", (), start, length)


def size_value(size: Size) -> Value:
    """A size as an int64 scalar. It is an argument even if constant, so kernels that differ only in it are one."""
    return reshape(iota(1, size), ())


def as_value(operand: Operand, dtype: str) -> Value:
    if isinstance(operand, Dim):
        return cast(size_value(operand), dtype)
    return operand if isinstance(operand, Value) else const(operand, dtype)


def apply(op: str, *operands: Operand) -> Value:
    """An elementwise primitive. Numbers take the dtype of the tensors; tensors are never promoted."""
    return make(op, _aligned(_typed(operands)))


def equal(a: Operand, b: Operand) -> Value:
    return apply("eq", a, b)


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return make("select", _aligned([condition, *_typed([yes, no])]))


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else make("cast", [x], dtype)


def bitcast(x: Value, dtype: str) -> Value:
    return make("bitcast", [x], dtype)


def broadcast(x: Value, shape: Iterable[Size]) -> Value:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if x.op == "const" and not x.shape:
        return make("const", (), x.dtype, shape, x.attrs[-1])
    return make("broadcast", [reshape(x, _padded(x.shape, len(shape)))], shape)


def reshape(x: Value, shape: Iterable[Size]) -> Value:
    shape = tuple(shape)
    source = x.operands[0] if x.op == "reshape" else x
    return source if source.shape == shape else make("reshape", [source], shape)


def transpose(x: Value, order: Iterable[int]) -> Value:
    order = tuple(order)
    return x if order == tuple(range(len(x.shape))) else make("transpose", [x], order)


def whole(shape: Shape) -> tuple[Span, ...]:
    return tuple(Span(0, size) for size in shape)


def window(x: Value, spans: Iterable[Span]) -> Value:
    spans = tuple(spans)
    return x if spans == whole(x.shape) else make("slice", [x], spans)


def narrow(x: Value, axis: int, start: Size, length: Size) -> Value:
    return window(x, (Span(start, length) if i == axis else span for i, span in enumerate(whole(x.shape))))


def update(base: Value, spans: Iterable[Span], part: Operand) -> Value:
    """`base` with a window replaced. It is done in place where nothing needs the old contents."""
    spans = tuple(spans)
    part = broadcast(as_value(part, base.dtype), (span.length for span in spans))
    return part if spans == whole(base.shape) and part.dtype == base.dtype else make("update", [base, part], spans)


def concat(pieces: Sequence[Value], axis: int) -> Value:
    return pieces[0] if len(pieces) == 1 else make("concat", pieces, axis)


def take(source: Value, indices: Value, axis: int = 0) -> Value:
    return make("take", [source, indices], axis)


def scatter(base: Value, indices: Value, part: Value, axis: int = 0) -> Value:
    """`base`, with `part` added, in order, to the elements that `take` would read."""
    return make("scatter", [base, indices, part], axis)


def put(base: Value, indices: Value, part: Value, axis: int = 0) -> Value:
    """`base`, with `part` in the place of the elements that `take` would read. Of equal indices, the last counts."""
    return make("put", [base, indices, part], axis)


def reduce(combine: str, x: Value, axes: Iterable[int]) -> Value:
    """Reduce with add, mul, max, min, and or or. The reduced axes stay, with size 1."""
    return make("reduce", [x], combine, tuple(sorted(set(axes))))


def cumsum(x: Value, axis: int) -> Value:
    return make("cumsum", [x], axis)


def matmul(left: Value, right: Value) -> Value:
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]])
    return make("matmul", [broadcast(x, batch + x.shape[-2:]) for x in (left, right)])


def contract(left: Value, right: Value, row_axes: int) -> Value:
    """`[batch, *rows, *depth]` times `[batch, depth, columns]`. The left one may be any view, and is not copied."""
    return make("contract", [left, right], row_axes)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*(_padded(shape, rank) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _typed(operands: Sequence[Operand]) -> list[Value]:
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
    require(bool(dtypes), "at least one operand must be a Value")
    return [as_value(operand, dtypes[0]) for operand in operands]


def _aligned(operands: Sequence[Value]) -> list[Value]:
    shapes = [operand.shape for operand in operands]
    if shapes.count(shapes[0]) == len(shapes):
        return list(operands)
    shape = broadcast_shapes(shapes)
    return [broadcast(operand, shape) for operand in operands]
