"""Every primitive: what it accepts, what type it gives, and what it means in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sot_kernels.ir.filters import Algorithm, unpacked_filters
from sot_kernels.ir.orders import Method, least_first
from sot_kernels.ir.precisions import Packing, packed_product, unpacked
from sot_kernels.ir.sizes import Dim, Shape, Size, volume

Array: TypeAlias = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}


class IRError(ValueError):
    """A value or a program breaks a rule of the IR."""


class Type(NamedTuple):
    dtype: str
    shape: Shape


class Span(NamedTuple):
    """The positions `start + step * i` along an axis, for `i` below `length`."""

    start: Size
    length: Size
    step: int = 1


Window: TypeAlias = tuple[Span, ...]


class Slide(NamedTuple):
    """`length` windows along an axis. Tap `k` of window `i` is at `stride * i + dilation * k - before`."""

    taps: Size
    length: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0

    @property
    def reach(self) -> Size:
        """From the first tap of the first window to just past the last tap of the last."""
        return self.stride * (self.length - 1) + self.dilation * (self.taps - 1) + 1


@dataclass
class Conditions:
    """What the typing rules ask of sizes. Constants are judged at once, and the rest before each run."""

    nonnegative: dict[Dim, None] = field(default_factory=dict)

    def at_most(self, small: Size, large: Size) -> None:
        slack = large - small
        if isinstance(slack, Dim):
            self.nonnegative[slack] = None
        else:
            require(slack >= 0, f"expected {small} to be at most {large}")

    def agree(self, left: Sequence[Size], right: Sequence[Size]) -> Shape:
        require(len(left) == len(right), f"the shapes {left} and {right} differ in rank")
        for a, b in zip(left, right, strict=True):
            if a != b:
                require(isinstance(a - b, Dim), f"the shapes {left} and {right} differ")
                self.at_most(a, b)
                self.at_most(b, a)
        return tuple(b if isinstance(b, int) else a for a, b in zip(left, right, strict=True))

    def inside(self, window: Window, shape: Shape) -> Shape:
        require(len(window) == len(shape), "a window needs one span for each axis")
        for (start, length, step), size in zip(window, shape, strict=True):
            for end in (start, start + step * (length - 1)):
                self.at_most(0, end)
                self.at_most(end + 1, size)
        return tuple(span.length for span in window)


@dataclass(frozen=True)
class Primitive:
    infer: Callable[..., Type]  # (conditions, operand types, *attrs)
    evaluate: Callable[..., Any]  # (operand arrays, *attrs), with every size resolved
    cost: int = 0  # roughly, vector instructions an element
    elementwise: bool = False
    is_view: bool = False  # it only rearranges its operand, which strides can do
    has_loops: bool = False  # of its own, so its result is always in memory
    addressed: slice = field(default_factory=lambda: slice(0))  # the operands that it reaches through strides


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise IRError(complaint)


def _shared_dtype(operands: Sequence[Type], kinds: str = "biuf") -> str:
    dtypes = sorted({operand.dtype for operand in operands})
    require(len(dtypes) == 1 and DTYPES[dtypes[0]].kind in kinds, f"operands of {' and '.join(dtypes)} are not allowed")
    return dtypes[0]


def _shared_shape(conditions: Conditions, operands: Sequence[Type]) -> Shape:
    shape = operands[0].shape
    for operand in operands[1:]:
        shape = conditions.agree(shape, operand.shape)
    return shape


def _newton_sqrt(x: Array) -> Array:
    """One step from an estimate of the inverse root. The last bits are the processor's, and 0 has no root."""
    estimate = 1 / np.sqrt(np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x))
    return np.asarray(x * (estimate * (x * -0.5 * (estimate * estimate) + 1.5)))


def _map(arity: int, kinds: str, function: Callable[..., Any], cost: int = 1, result: str = "") -> Primitive:
    def infer(conditions: Conditions, operands: Sequence[Type]) -> Type:
        require(len(operands) == arity, f"expected {arity} operands")
        dtype = _shared_dtype(operands, kinds)
        return Type(result or dtype, _shared_shape(conditions, operands))

    return Primitive(infer, lambda arrays: function(*arrays), cost, elementwise=True)


def _select(conditions: Conditions, operands: Sequence[Type]) -> Type:
    require(len(operands) == 3 and operands[0].dtype == "bool", "expected a bool condition and two choices")
    return Type(_shared_dtype(operands[1:]), _shared_shape(conditions, operands))


def _bitcast(_: Conditions, operands: Sequence[Type], dtype: str) -> Type:
    pairs = {"int32", "float32"}, {"int64", "float64"}
    require({operands[0].dtype, dtype} in pairs, "only an integer and a float of one width trade their bits")
    return Type(dtype, operands[0].shape)


def _broadcast(conditions: Conditions, operands: Sequence[Type], shape: Shape) -> Type:
    source = operands[0]
    require(len(source.shape) == len(shape), "broadcasting keeps the rank")
    conditions.agree([new if old == 1 else old for old, new in zip(source.shape, shape, strict=True)], shape)
    return Type(source.dtype, shape)


def _reshape(conditions: Conditions, operands: Sequence[Type], shape: Shape) -> Type:
    conditions.agree([volume(operands[0].shape)], [volume(shape)])
    return Type(operands[0].dtype, shape)


def _transpose(_: Conditions, operands: Sequence[Type], order: tuple[int, ...]) -> Type:
    dtype, shape = operands[0]
    require(sorted(order) == list(range(len(shape))), f"{order} is not an order of {len(shape)} axes")
    return Type(dtype, tuple(shape[axis] for axis in order))


def _update(conditions: Conditions, operands: Sequence[Type], window: Window) -> Type:
    base, part = operands
    conditions.agree(conditions.inside(window, base.shape), part.shape)
    return Type(_shared_dtype(operands), base.shape)


def _concat(conditions: Conditions, operands: Sequence[Type], axis: int) -> Type:
    require(all(0 <= axis < len(shape) for _, shape in operands), f"there is no axis {axis}")
    rest = _shared_shape(conditions, [Type(dtype, shape[:axis] + shape[axis + 1 :]) for dtype, shape in operands])
    return Type(_shared_dtype(operands), (*rest[:axis], sum(shape[axis] for _, shape in operands), *rest[axis:]))


def _take(_: Conditions, operands: Sequence[Type], axis: int) -> Type:
    (dtype, shape), indices = operands
    require(indices.dtype == "int64" and 0 <= axis < len(shape), "expected int64 indices and an axis of the source")
    return Type(dtype, shape[:axis] + indices.shape + shape[axis + 1 :])


def _scatter(conditions: Conditions, operands: Sequence[Type], axis: int) -> Type:
    base, indices, part = operands
    conditions.agree(_take(conditions, [base, indices], axis).shape, part.shape)
    return Type(_shared_dtype([base, part], "iuf"), base.shape)


def _reduce(conditions: Conditions, operands: Sequence[Type], combine: str, axes: tuple[int, ...]) -> Type:
    require(combine in REDUCTIONS, f"cannot reduce with {combine}")
    dtype, shape = PRIMITIVES[combine].infer(conditions, [operands[0]] * 2)
    require(set(axes) <= set(range(len(shape))), f"{axes} are not axes of {shape}")
    return Type(dtype, tuple(1 if axis in axes else size for axis, size in enumerate(shape)))


def _cumsum(_: Conditions, operands: Sequence[Type], axis: int) -> Type:
    require(0 <= axis < len(operands[0].shape), f"there is no axis {axis}")
    return Type(_shared_dtype(operands, "iuf"), operands[0].shape)


def _order(conditions: Conditions, operands: Sequence[Type], count: Size, _: Method) -> Type:
    dtype, shape = operands[0]
    require(dtype in ("int32", "int64") and bool(shape), "expected rows of int32 or int64 keys")
    conditions.at_most(count, shape[-1])
    conditions.at_most(shape[-1], _LARGEST_COORDINATE)
    return Type("int64", (*shape[:-1], count))


def _ordered(arrays: Sequence[Array], count: int, method: Method) -> Array:
    return np.apply_along_axis(lambda row: np.array(least_first(row.tolist(), count, method)), -1, arrays[0])


def _matmul(conditions: Conditions, operands: Sequence[Type]) -> Type:
    left, right = (operand.shape for operand in operands)
    require(min(len(left), len(right)) >= 2, "expected matrices")
    conditions.agree(left[-1:], right[-2:-1])
    return Type(_shared_dtype(operands, "f"), (*conditions.agree(left[:-2], right[:-2]), left[-2], right[-1]))


def _unpack(_: Conditions, operands: Sequence[Type], packing: Packing) -> Type:
    require(operands[-1] == ("int32", packing.words), f"expected the words of {packing}")
    return Type("float32", (packing.depth, packing.columns))


def _packed_matmul(conditions: Conditions, operands: Sequence[Type], packing: Packing) -> Type:
    (dtype, shape), matrix = operands[0], _unpack(conditions, operands, packing)
    require(dtype == matrix.dtype, "a packed matrix multiplies float32")
    conditions.agree(shape[-1:], matrix.shape[:1])
    return Type(dtype, (*shape[:-1], packing.columns))


def _contract(conditions: Conditions, operands: Sequence[Type], row_axes: int) -> Type:
    (dtype, shape), right = operands
    require(0 < row_axes < len(shape) - 1 and len(right.shape) == 3, "expected a batch, rows and a depth")
    require(right.shape[-1] != 1, "a product with one column is better spelt as a sum")
    matrices = (shape[0], volume(shape[1 : 1 + row_axes]), volume(shape[1 + row_axes :]))
    return _matmul(conditions, [Type(dtype, matrices), right])


def _strided(conditions: Conditions, operands: Sequence[Type], axes: tuple[tuple[Size, Size], ...]) -> Type:
    """Flat memory, with a length and a stride for each axis."""
    dtype, shape = operands[0]
    require(len(shape) == 1 and bool(axes), "expected flat memory, and at least one axis")
    for _, stride in axes:
        conditions.at_most(0, stride)
    conditions.at_most(1 + sum((length - 1) * stride for length, stride in axes), shape[0])
    return Type(dtype, tuple(length for length, _ in axes))


def _windows(conditions: Conditions, operands: Sequence[Type], slides: tuple[Slide, ...]) -> Type:
    dtype, shape = operands[0]
    require(0 < len(slides) <= len(shape), "expected a slide for each of the last few axes")
    conditions.inside(tuple(Span(0 - slide.before, slide.reach) for slide in slides), shape[-len(slides) :])
    return Type(dtype, (*shape[: -len(slides)], *_sliding(slides), *(slide.taps for slide in slides)))


def _conv(conditions: Conditions, operands: Sequence[Type], slides: tuple[Slide, ...], groups: int) -> Type:
    image, filters = (operand.shape for operand in operands)
    require(len(image) == len(filters) == len(slides) + 2 > 2, "expected a slide for each axis after the second")
    require(groups == 1 or (groups > 1 and isinstance(filters[0], int) and filters[0] % groups == 0), "uneven groups")
    conditions.agree([groups * filters[1], *filters[2:]], [image[1], *(slide.taps for slide in slides)])
    for slide, extent in zip(slides, image[2:], strict=True):
        for size in (extent, slide.reach, slide.before, 0 - slide.before):
            conditions.at_most(size, _LARGEST_COORDINATE)
    return Type(_shared_dtype(operands, "f"), (image[0], filters[0], *_sliding(slides)))


def _conv_last(conditions: Conditions, operands: Sequence[Type], slides: tuple[Slide, ...], method: Algorithm) -> Type:
    (dtype, (batch, *space, channels)), filters, *guards = operands
    require(dtype == "float32" and guards == [("bool", ())] * bool(method.side), "expected float32, and a guard")
    if method.is_packed:
        conditions.at_most(math.prod(method.panels), volume(filters.shape))
    else:
        conditions.agree(filters.shape, method.shape)
    types = [Type(dtype, (batch, channels, *space)), Type(filters.dtype, method.shape)]
    _, count, *lengths = _conv(conditions, types, slides, method.groups).shape
    return Type(dtype, (batch, *lengths, count))


def _recurrence(conditions: Conditions, operands: Sequence[Type], cell: Any, _: bool, packing: Packing | None) -> Type:
    initial, weights, *sequences = (operand.shape for operand in operands)
    require(packing is None or weights == packing.words, "expected the words of a packed matrix")
    weights = (packing.depth, packing.columns) if packing else weights
    require(len(initial) == len(weights) == 2 and {*map(len, sequences)} == {3}, "expected matrices and sequences")
    conditions.at_most(weights[0], initial[1])
    widths = initial[1], weights[1], sum(shape[2] for shape in sequences)
    conditions.agree(widths, [count * cell.width for count in cell.parts])
    for shape in sequences:
        conditions.agree(shape[:2], [sequences[0][0], initial[0]])
    return Type(_shared_dtype([operands[0], *operands[1 + bool(packing) :]], "f"), (sequences[0][0] + 1, *initial))


def _recurred(arrays: Sequence[Array], cell: Any, reverse: bool, packing: Packing | None) -> Array:
    (initial, weights, *sequences), order = arrays, slice(None, None, -1 if reverse else 1)
    states = [initial]
    for inputs in zip(*(sequence[order] for sequence in sequences), strict=True):
        left = states[-1][:, : packing.depth if packing else len(weights)]
        product = packed_product(left, weights.view(np.int32), packing) if packing else left @ weights
        states.append(cell.evaluate(states[-1], product, *inputs))
    return np.stack(states[order])


def _sliding(slides: Sequence[Slide]) -> Shape:
    require(all(slide.stride > 0 and slide.dilation > 0 for slide in slides), "windows slide forwards")
    return tuple(slide.length for slide in slides)


def _patches(image: Array, slides: Sequence[Any]) -> Array:
    """The windows, and then their taps, in place of the last axes. Taps outside the image are 0."""
    rank, first = len(slides), image.ndim - len(slides)
    padded = np.pad(image, [(0, 0)] * first + [(0, 1)] * rank)
    axes = np.ix_(*(range(slide.length) for slide in slides), *(range(slide.taps) for slide in slides))
    places = [s.stride * i + s.dilation * k - s.before for s, i, k in zip(slides, axes, axes[rank:], strict=False)]
    inside = (np.where((at >= 0) & (at < n), at, n) for at, n in zip(places, image.shape[first:], strict=True))
    return padded[(..., *inside)]


def _convolved(arrays: Sequence[Array], slides: Sequence[Any], groups: int) -> Array:
    image, filters = arrays
    batch, lengths = len(image), [slide.length for slide in slides]
    patches = _patches(image, slides).reshape(batch, groups, filters.shape[1], math.prod(lengths), -1)
    weights = filters.reshape(groups, -1, filters.shape[1], patches.shape[-1])
    return np.asarray(np.einsum("ngcpt,goct->ngop", patches, weights)).reshape(batch, -1, *lengths)


def _convolved_last(arrays: Sequence[Array], slides: Sequence[Any], method: Algorithm) -> Array:
    operands = np.moveaxis(arrays[0], -1, 1), unpacked_filters(arrays[1], method)
    return np.moveaxis(_convolved(operands, slides, method.groups), 1, -1)


def _positions(window: Sequence[tuple[int, int, int]]) -> Any:
    return np.ix_(*(start + step * np.arange(length) for start, length, step in window))


def _updated(arrays: Sequence[Array], window: Sequence[tuple[int, int, int]]) -> Array:
    result = np.array(arrays[0])
    result[_positions(window)] = arrays[1]
    return result


def _scattered(arrays: Sequence[Array], axis: int, adds: bool = True) -> Array:
    result, indices, part = np.array(arrays[0]), *arrays[1:]
    places: Any = (*[slice(None)] * axis, np.clip(indices, 0, result.shape[axis] - 1))
    if adds:
        np.add.at(result, places, part)
    else:
        result[places] = part
    return result


def _fmod(a: Array, b: Array) -> Any:
    return np.fmod(a, b if a.dtype.kind == "f" else np.where(b == 0, 1, b))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - _fmod(a, b)) // np.where(b == 0, 1, b)


def _source(_: Conditions, operands: Sequence[Type], dtype: str, shape: Shape, *attrs: object) -> Type:
    return Type(dtype, shape)


_LARGEST_COORDINATE = 2**30  # so that the place of a tap fits in a 32-bit lane
_LIBRARY_CALL = 100  # the cost of a function that is computed one lane at a time

REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}

_predicate = partial(_map, 2, "biuf", result="bool")
_view = partial(Primitive, is_view=True)
_stored = partial(Primitive, has_loops=True)
_product = partial(Primitive, has_loops=True, addressed=slice(2))

PRIMITIVES: dict[str, Primitive] = {
    "param": Primitive(_source, lambda *_: require(False, "a parameter has no value until one is given")),
    "const": Primitive(_source, lambda _, dtype, shape, bits: np.full(shape, np.frombuffer(bits, dtype)[0])),
    "data": Primitive(_source, lambda _, dtype, shape, data: data.array),
    "iota": Primitive(lambda _, __, start, n: Type("int64", (n,)), lambda _, start, n: start + np.arange(n)),
    "copy": _map(1, "biuf", np.array, cost=0),
    "cast": Primitive(lambda _, xs, dtype: Type(dtype, xs[0].shape), lambda xs, dtype: xs[0].astype(dtype), 1, True),
    "bitcast": Primitive(_bitcast, lambda xs, dtype: xs[0].view(dtype), elementwise=True),
    "select": Primitive(_select, lambda xs: np.where(*xs), 1, True),
    "add": _map(2, "iuf", np.add),
    "sub": _map(2, "iuf", np.subtract),
    "mul": _map(2, "iuf", np.multiply),
    # Integers are divided towards zero, and a divisor of 0 counts as 1, so that no kernel can trap.
    "div": _map(2, "iuf", _divide, cost=4),
    "fmod": _map(2, "iuf", _fmod, cost=_LIBRARY_CALL),
    "pow": _map(2, "f", np.power, cost=_LIBRARY_CALL),
    # NaN wins, and a tie gives the second operand.
    "max": _map(2, "iuf", lambda a, b: np.where((a > b) | (a != a), a, b)),
    "min": _map(2, "iuf", lambda a, b: np.where((a < b) | (a != a), a, b)),
    "and": _map(2, "biu", np.bitwise_and),
    "or": _map(2, "biu", np.bitwise_or),
    "xor": _map(2, "biu", np.bitwise_xor),
    # The count is taken modulo the width, and a right shift keeps the sign.
    "shl": _map(2, "i", lambda a, b: a << (b & 8 * a.itemsize - 1)),
    "shr": _map(2, "i", lambda a, b: a >> (b & 8 * a.itemsize - 1)),
    "not": _map(1, "biu", np.invert),
    "eq": _predicate(np.equal),
    "ne": _predicate(np.not_equal),
    "lt": _predicate(np.less),
    "le": _predicate(np.less_equal),
    "neg": _map(1, "iuf", np.negative),
    "abs": _map(1, "if", np.abs),
    "floor": _map(1, "f", np.floor),
    "ceil": _map(1, "f", np.ceil),
    "trunc": _map(1, "f", np.trunc),
    "rint": _map(1, "f", np.rint),
    "sqrt": _map(1, "f", np.sqrt, cost=6),
    "newton_sqrt": _map(1, "f", _newton_sqrt, cost=6),
    "exp": _map(1, "f", np.exp, cost=14),
    "expm1": _map(1, "f", np.expm1, cost=18),
    "log": _map(1, "f", np.log, cost=26),
    "log1p": _map(1, "f", np.log1p, cost=34),
    "tanh": _map(1, "f", np.tanh, cost=16),
    "erf": _map(1, "f", np.vectorize(math.erf, otypes=[float]), cost=20),
    "atan": _map(1, "f", np.arctan, cost=28),
    "sin": _map(1, "f", np.sin, cost=40),
    "cos": _map(1, "f", np.cos, cost=40),
    "broadcast": _view(_broadcast, lambda xs, shape: np.broadcast_to(xs[0], shape)),
    "reshape": _view(_reshape, lambda xs, shape: xs[0].reshape(shape)),
    "transpose": _view(_transpose, lambda xs, order: xs[0].transpose(order)),
    "slice": _view(
        lambda conditions, xs, window: Type(xs[0].dtype, conditions.inside(window, xs[0].shape)),
        lambda xs, window: xs[0][_positions(window)],
    ),
    "strided": _view(_strided, lambda xs, axes: xs[0][sum(np.ix_(*(np.arange(n) * stride for n, stride in axes)))]),
    "windows": _view(_windows, lambda xs, slides: _patches(xs[0], slides)),
    "contiguous": _stored(lambda _, xs: xs[0], lambda xs: xs[0], addressed=slice(1)),  # a copy from memory to memory
    "update": _stored(_update, _updated),
    "concat": _stored(_concat, np.concatenate),
    # Indices are clamped, so that no kernel reads outside its buffers. A program rejects bad ones with a check.
    "take": Primitive(_take, lambda xs, axis: np.take(xs[0], xs[1], axis, mode="clip"), cost=5, addressed=slice(1)),
    "scatter": _stored(_scatter, _scattered),
    "put": _stored(_scatter, partial(_scattered, adds=False)),
    "reduce": _stored(_reduce, lambda xs, combine, axes: REDUCTIONS[combine].reduce(xs[0], axes, keepdims=True)),
    "cumsum": _stored(_cumsum, lambda xs, axis: np.cumsum(xs[0], axis)),
    "order": _stored(_order, _ordered, addressed=slice(1)),
    "matmul": _product(_matmul, lambda xs: np.matmul(*xs)),
    "contract": _product(_contract, lambda xs, _: xs[0].reshape(len(xs[0]), -1, xs[1].shape[1]) @ xs[1]),
    "unpack": Primitive(_unpack, lambda xs, packing: unpacked(xs[0], packing)),
    "packed_matmul": _product(_packed_matmul, lambda xs, packing: packed_product(xs[0], xs[1], packing)),
    "conv": _product(_conv, _convolved),
    "conv_last": _stored(_conv_last, _convolved_last, addressed=slice(None)),  # with channels last
    "recurrence": _stored(_recurrence, _recurred, addressed=slice(1, None)),
}
VIEWS = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.is_view)
