"""Views, and the ops that rearrange, join, cut, pad and repeat."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from sot_executor.graph import Size, Sizes, Var
from sot_executor.graph.ir import leaves
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import (
    COUNT,
    Ints,
    Shape,
    agree,
    as_image,
    at_least,
    axes_of,
    axis_of,
    broadcast,
    broadcast_shapes,
    common_shape,
    elements_of_x,
    given,
    image_of,
    like_x,
    padded,
    pattern,
    replaced,
    require,
    shapes_in,
)

define("real imag share_data Tensor.data", "x", like_x, view=True)
define("Tensor.detach", "x", like_x, view=True, elements=elements_of_x)
define("Tensor.contiguous", "x", like_x, view=True, compacts=True)
define("copy_to Tensor._copy_to", "x; place blocking", like_x, view=True, elements=elements_of_x)
define("Tensor._tensor_use_gpudnn", "x; use_cudnn", like_x, view=True)
define("as_real", "x", pattern("*->*2"), view=True)
# Whether these succeed depends on strides, which are not guarded.
define("as_complex", "x", pattern("*2->*"), view=True, fallible=True)
define("as_strided", "x; shape strides offset", given, symbolic=True, view=True, undefined=True, fallible=True)
define("view_dtype", "x; dtype", like_x, view=True, fallible=True)

define("flip reverse", "x axes", like_x)
define("roll", "x shifts axis=None", like_x, symbolic=True)
define("tril triu", "x diagonal=0", like_x, symbolic=True)


def _is_free(s: Sizes, size: Size) -> bool:
    """Whether a requested size is the -1 that leaves it to the op."""
    return s.less(size, 0) and s.static(size) < 0


@shape_of("reshape", "x; shape", symbolic=True, view=True, elements=elements_of_x)
@shape_of("view_shape", "x; shape", symbolic=True, view=True, fallible=True)
def reshape(s: Sizes, x: Var, shape: Ints) -> Shape:
    at_least(s, 1, x.shape)
    sizes = [x.shape[at] if s.equal(size, 0) else size for at, size in enumerate(shape)]
    for at in [at for at, size in enumerate(sizes) if _is_free(s, size)]:
        sizes[at] = s.floordiv(product(x.shape), product(sizes[:at] + sizes[at + 1 :]))
    require(s.equal(product(sizes), product(x.shape)))
    return tuple(sizes)


@shape_of("flatten", "x; start stop", view=True, elements=elements_of_x)
def flatten(s: Sizes, x: Var, start: Size, stop: Size) -> Shape:
    first, last = axes_of(s, [start, stop], len(x.shape))
    return (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :])


@shape_of("transpose", "x; order", view=True)
def transpose(s: Sizes, x: Var, order: Ints) -> Shape:
    return tuple(x.shape[axis] for axis in axes_of(s, order, len(x.shape)))


@shape_of("squeeze", "x; axes", view=True, elements=elements_of_x)
def squeeze(s: Sizes, x: Var, axes: Any) -> Shape:
    chosen = axes_of(s, axes, len(x.shape)) or range(len(x.shape))
    return tuple(size for at, size in enumerate(x.shape) if not (at in chosen and s.equal(size, 1) and s.static(size)))


@shape_of("unsqueeze", "x; axes", view=True, elements=elements_of_x)
def unsqueeze(s: Sizes, x: Var, axes: Any) -> Shape:
    shape = list(x.shape)
    for axis in leaves(axes):
        shape.insert(axis_of(s, axis, len(shape) + 1), 1)
    return tuple(shape)


@shape_of("expand", "x; shape", symbolic=True, view=True)
@shape_of("expand_as", "x y; shape=None", symbolic=True, view=True)
def expand(s: Sizes, x: Var, shape: Ints, y: Var | None = None) -> Shape:
    shape = y.shape if y else shape
    own = padded(x.shape, len(shape))
    wanted = tuple(kept if _is_free(s, size) else size for kept, size in zip(own, shape, strict=True))
    for size in wanted:
        s.equal(size, 0)
    agree(s, wanted, broadcast_shapes(s, own, wanted))
    return wanted


define("broadcast_tensors", "x", lambda s, x: [broadcast(s, x=x)] * len(x))
define("meshgrid", "lines", lambda s, lines: [tuple(map(product, shapes_in(lines)))] * len(lines))


@shape_of("repeat_interleave_with_tensor_index", "x repeats; axis", data_dependent_axis=0)
def repeat_each(s: Sizes, x: Var, axis: int) -> Shape:
    return replaced(x.shape, axis_of(s, axis, len(x.shape)), COUNT)


@shape_of("tile", "x; repeats", symbolic=True)
def tile(s: Sizes, x: Var, repeats: Ints) -> Shape:
    rank = max(len(x.shape), len(repeats))
    return tuple(map(operator.mul, padded(x.shape, rank), padded(at_least(s, 1, repeats), rank)))


define("kron", "x y", lambda s, x, y: tile(s, x, y.shape))


@shape_of("repeat_interleave", "x; repeats axis output_size=-1", symbolic=True)
def repeat_interleave(s: Sizes, x: Var, repeats: Size, axis: Size, output_size: Size) -> Shape:
    at = axis_of(s, axis, len(x.shape))
    require(s.less(0, repeats) and (_is_free(s, output_size) or s.equal(output_size, x.shape[at] * repeats)))
    return replaced(x.shape, at, x.shape[at] * repeats)


@shape_of("concat", "x; axis", elements=elements_of_x)
def concat(s: Sizes, x: Sequence[Var], axis: Size) -> Shape:
    at = axis_of(s, axis, len(x[0].shape))
    for part in x:
        agree(s, replaced(x[0].shape, at), replaced(part.shape, at))
    return replaced(x[0].shape, at, sum(part.shape[at] for part in x))


@shape_of("stack", "x; axis", elements=elements_of_x)
def stack(s: Sizes, x: Sequence[Var], axis: Size) -> Shape:
    shape, at = common_shape(s, x), axis_of(s, axis, len(x[0].shape) + 1)
    return (*shape[:at], len(x), *shape[at:])


@shape_of("split", "x; sections axis", symbolic=True, view=True, elements=elements_of_x)
def split(s: Sizes, x: Var, sections: Ints, axis: Size) -> list[Shape]:
    at = axis_of(s, axis, len(x.shape))
    rest = x.shape[at] - sum(size for size in sections if not _is_free(s, size))
    require(s.less(0, rest) if any(_is_free(s, size) for size in sections) else s.equal(rest, 0))
    return [replaced(x.shape, at, rest if _is_free(s, size) else size) for size in sections]


@shape_of("split_with_num", "x; count axis", view=True, elements=elements_of_x)
def split_evenly(s: Sizes, x: Var, count: int, axis: Size) -> list[Shape]:
    return split(s, x, [s.floordiv(x.shape[axis_of(s, axis, len(x.shape))], count)] * count, axis)


@shape_of("unbind", "x; axis", view=True, elements=elements_of_x)
@shape_of("unstack", "x; axis count", view=True, elements=elements_of_x)
def unbind(s: Sizes, x: Var, axis: int) -> list[Shape]:
    return [replaced(x.shape, axis_of(s, axis, len(x.shape)))] * s.static(x.shape[axis])


@shape_of("pad", "x; widths value", symbolic=True, data="value")
def pad(s: Sizes, x: Var, widths: Ints) -> Shape:
    at_least(s, 0, widths)
    return tuple(size + widths[2 * at] + widths[2 * at + 1] for at, size in enumerate(x.shape))


@shape_of("pad3d", "x; widths mode value layout", symbolic=True)
def pad3d(s: Sizes, x: Var, widths: Ints, mode: str, layout: str) -> Shape:
    channels, sizes = image_of(x, layout)
    befores, afters = widths[-2::-2], widths[::-2]
    if mode != "constant":  # which crops where a width is negative
        at_least(s, 0, widths)
    if mode == "reflect":
        at_least(s, 1, [size - side for sides in (befores, afters) for size, side in zip(sizes, sides, strict=True)])
    padded_sizes = map(sum, zip(at_least(s, 1, sizes), befores, afters, strict=True))
    return as_image(x, layout, channels, at_least(s, 1, padded_sizes))


@shape_of("crop", "x; shape offsets", symbolic=True)
def crop(s: Sizes, x: Var, shape: Ints, offsets: Ints) -> Shape:
    room = [size - skipped for size, skipped in zip(x.shape, at_least(s, 0, offsets), strict=True)]
    kept = [most if _is_free(s, size) else size for size, most in zip(shape, room, strict=True)]
    at_least(s, 0, map(operator.sub, room, kept))
    return at_least(s, 1, kept)


def _window_count(s: Sizes, size: Size, window: int, step: int) -> Size:
    require(not s.less(size, window))
    return s.floordiv(size - window, step) + 1


@shape_of("tensor_unfold", "x; axis window step", view=True)
def windows(s: Sizes, x: Var, axis: int, window: int, step: int) -> Shape:
    at = axis_of(s, axis, len(x.shape))
    return (*replaced(x.shape, at, _window_count(s, x.shape[at], window, step)), window)


@shape_of("frame", "x; window step axis")
def frame(s: Sizes, x: Var, window: int, step: int, axis: int) -> Shape:
    count = _window_count(s, x.shape[axis], window, step)
    return (*x.shape[:-1], window, count) if axis else (count, window, *x.shape[1:])


@shape_of("overlap_add", "x; step axis")
def overlap_add(s: Sizes, x: Var, step: int, axis: int) -> Shape:
    count, window, *others = x.shape[:: -1 if axis else 1]
    require(not s.less(window, step))
    return ((count - 1) * step + window, *others)[:: -1 if axis else 1]


@shape_of("diagonal", "x; offset=0 axis1=0 axis2=1", view=True)
def diagonal(s: Sizes, x: Var, offset: int, axis1: int = 0, axis2: int = 1) -> Shape:
    row, column = axes_of(s, [axis1, axis2], len(x.shape))
    rows, columns = at_least(s, 1, [x.shape[row] + min(offset, 0), x.shape[column] - max(offset, 0)])
    return (*(size for at, size in enumerate(x.shape) if at not in (row, column)), s.minimum(rows, columns))


define("trace", "x; offset axis1 axis2", lambda s, **arguments: diagonal(s, **arguments)[:-1])


@shape_of("diag", "x; offset padding")
def diag(s: Sizes, x: Var, offset: int) -> Shape:
    return (x.shape[0] + abs(offset),) * 2 if len(x.shape) == 1 else diagonal(s, x, offset)


@shape_of("diag_embed", "x; offset axis1 axis2")
def diag_embed(s: Sizes, x: Var, offset: int, axis1: int, axis2: int) -> Shape:
    shape = list(x.shape[:-1])
    for at in sorted(axes_of(s, [axis1, axis2], len(x.shape) + 1)):
        shape.insert(at, x.shape[-1] + abs(offset))
    return tuple(shape)


@shape_of("fill_diagonal", "x; value offset wrap")
def fill_diagonal(s: Sizes, x: Var) -> Shape:
    require(len(x.shape) == 2 or all(s.equal(size, x.shape[0]) for size in x.shape))
    return x.shape


@shape_of("fill_diagonal_tensor", "x y; offset axis1 axis2")
def fill_diagonal_tensor(s: Sizes, x: Var, y: Var, offset: int, axis1: int, axis2: int) -> Shape:
    *batch, length = diagonal(s, x, offset, axis1, axis2)
    agree(s, [product(batch), length], [product(y.shape[:-1]), y.shape[-1]])
    return x.shape
