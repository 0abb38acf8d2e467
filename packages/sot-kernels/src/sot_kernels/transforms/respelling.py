"""Products, convolutions and pools that run better when they are spelt another way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.sizes import may_exceed, quotient, volume
from sot_kernels.ir.sliding import windows
from sot_kernels.ir.values import Value, broadcast, const, make, narrow, reduce, reshape, transpose
from sot_kernels.transforms.recurrences import packed_weights

_FEW_COLUMNS = 8
_SHALLOW, _WIDE = 8, 64  # such a product only writes memory, which is quicker row by row than in panels
_FEW_TAPS = 4
_SMALL_IMAGE = 32  # windows
_FEW_FILTERS = 24  # in a group: they would not repay the copies


def respell(program: Program) -> Program:
    return _respelt(program, _RULES)


def separate_pools(program: Program) -> Program:
    """For passes that would hide a pool's shape from `respell`."""
    return _respelt(program, {"reduce": [_separated_pooling]})


def _respelt(program: Program, rules: Mapping[str, Sequence[Callable[..., Value | None]]]) -> Program:
    def respelt(value: Value, operands: Sequence[Value]) -> Value | None:
        spellings = (rule(value, *operands) for rule in rules[value.op])
        return next((better for better in spellings if better is not None), None)

    def rewrite(value: Value, operands: Sequence[Value]) -> Value:
        better = respelt(value, operands) if value.op in rules else None
        return with_operands(value, operands) if better is None else better

    changes = any(respelt(value, value.operands) is not None for value in program.body if value.op in rules)
    return rebuild(program, rewrite) if changes else program


def _joined_images(conv: Value, image: Value, filters: Value) -> Value | None:
    """A batch of small images becomes one more axis of a single image."""
    (slides, groups), (batch, count, *space) = conv.attrs, conv.shape
    if batch == 1 or not may_exceed(count, _FEW_FILTERS * groups) or may_exceed(volume(space), _SMALL_IMAGE):
        return None
    swap = (1, 0, *range(2, len(image.shape)))
    stack = make("copy", [transpose(image, swap)])
    filters = reshape(filters, (*filters.shape[:2], 1, *filters.shape[2:]))
    result = make("conv", [reshape(stack, (1, *stack.shape)), filters], (Slide(1, batch), *slides), groups)
    return transpose(reshape(result, result.shape[1:]), swap)


def _scaled_channels(conv: Value, image: Value, filters: Value) -> Value | None:
    """A depthwise filter of one tap only scales its channel."""
    slides, _ = conv.attrs
    if (
        filters.size != image.shape[1]
        or conv.shape != image.shape
        or slides != tuple(Slide(1, n) for n in image.shape[2:])
    ):
        return None
    return image * reshape(filters, filters.shape[:1] + (1,) * len(slides)) + 0  # as a sum, it is never -0.0


def _separated_pooling(pooled: Value, patches: Value) -> Value | None:
    """The extreme of a large square is the extreme of those of its rows, which neighbouring windows share."""
    (combine, axes), rank = pooled.attrs, len(patches.shape)
    if patches.op != "windows" or combine not in ("max", "min") or axes != (rank - 2, rank - 1):
        return None
    (image,), (slides,) = patches.operands, patches.attrs
    if len(slides) != 2 or any(slide.stride > 1 or not may_exceed(slide.taps, _FEW_TAPS) for slide in slides):
        return None
    down, across = slides
    rows = reshape(reduce(combine, windows(image, [across]), [rank - 2]), (*image.shape[:-1], across.length))
    return reduce(combine, windows(rows, [down, Slide(1, across.length)]), axes)


def _transposed_product(product: Value, left: Value, right: Value) -> Value | None:
    """Few columns become few rows, if the left operand lies that way already. A few outer products are elementwise."""
    *batch, rows, columns = range(len(product.shape))
    swap = (*batch, columns, rows)
    is_transposed = (left.op, left.attrs) == ("transpose", (swap,)) and may_exceed(product.shape[rows], _FEW_COLUMNS)
    deepest = _SHALLOW if is_transposed and may_exceed(product.shape[columns], _WIDE) else 1
    if isinstance(depth := left.shape[-1], int) and depth <= deepest:
        terms = (narrow(left, columns, k, 1) * narrow(right, rows, k, 1) for k in range(depth))
        return sum(terms, const(0, product.dtype))  # as any sum starts from 0.0, and so is never -0.0
    if is_transposed and product.shape[columns] != 1 and not may_exceed(product.shape[columns], _FEW_COLUMNS):
        return transpose(transpose(right, swap) @ left.operands[0], swap)
    return None


def _grouped_heads(product: Value, left: Value, right: Value) -> Value | None:
    """Heads that share their keys or values become more rows of one product, and the repeated copy is never made."""
    if len(right.shape) < 3 or (shared := _without_repeats(right, len(right.shape) - 3)) is None:
        return None
    rows = quotient(volume(left.shape[:-1]), volume(shared.shape[:-2]))
    return reshape(reshape(left, (*shared.shape[:-2], rows, left.shape[-1])) @ shared, product.shape) if rows else None


def _without_repeats(x: Value, axis: int) -> Value | None:
    """One of each run of equal elements, if a reshape has merged a broadcast axis into the end of this one."""
    if x.op == "transpose":
        inner = _without_repeats(x.operands[0], x.attrs[0][axis])
        return None if inner is None else transpose(inner, x.attrs[0])
    if x.op != "reshape" or (spread := x.operands[0]).op != "broadcast":
        return None
    source, after = spread.operands[0], volume(x.shape[axis + 1 :])
    for merged, (old, repeats) in enumerate(zip(source.shape, spread.shape, strict=True)):
        is_last = old == 1 != repeats and volume(spread.shape[merged + 1 :]) == after
        if is_last and (length := quotient(x.shape[axis], repeats)):
            once = broadcast(source, (*spread.shape[:merged], 1, *spread.shape[merged + 1 :]))
            return reshape(once, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return None


_RULES: dict[str, list[Callable[..., Value | None]]] = {
    "recurrence": [packed_weights],
    "reduce": [_separated_pooling],
    "conv": [_scaled_channels, _joined_images],
    "matmul": [_transposed_product, _grouped_heads],
}
