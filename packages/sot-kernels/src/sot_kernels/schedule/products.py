"""The schedule of each matrix product, and the scratch that it needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from sot_kernels.ir.sizes import Dim, Size, dense_strides, estimate, may_exceed, volume
from sot_kernels.loops.steps import Access, Buffer, Depth, Instr, Loop, copy_loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import collapsed, with_unit_axis
from sot_kernels.schedule.pairing import as_paired, spare_sizes, unless_sparse
from sot_kernels.schedule.plan import Depthwise, Dots, Gemm, If, Indirect, Product, Stencil, Step, Streamed
from sot_kernels.target import Target


def schedule_matmul(loop: Loop, target: Target) -> Iterator[Step]:
    """If the number of rows is not known, there may be two schedules, of which the program picks one as it runs."""
    loop = with_product_axes(loop)
    rows, few = loop.shape[-2], _for_few_rows(loop, target)
    if few and isinstance(rows, int):
        yield few[1]
        return
    steps = _for_many_rows(loop, target, has_rival=bool(few))
    if few and not isinstance(spare := few[0] - rows, int):
        yield If(spare, (few[1],), steps)
    else:
        yield from steps


def scheduled(
    loop: Loop, schedule: Gemm | Streamed | Dots | Stencil | Indirect | Depthwise, **scratch: Size
) -> Product:
    """`scratch` gives the length of each buffer that the schedule works in."""
    dtype = _dot(loop).dtype
    buffers = tuple((name, Buffer("scratch", dtype, length)) for name, length in scratch.items() if length != 0)
    return Product(loop.shape, loop.body, loop.stores, schedule=schedule, scratch=buffers)


def as_gemm(
    loop: Loop, target: Target, skips_zeros: Literal["left", "right"] | None = None, is_cached: bool = False
) -> Product:
    """`is_cached` says that the operands and the result are in the cache already."""
    dot, rows = _dot(loop), loop.shape[-2]
    depth: Depth = dot.attr
    lanes, panel = costs.lanes(target, dot.dtype), costs.panel_width(target, dot.dtype)
    k_block, dot_columns = _k_block(loop, target), 0 if skips_zeros else _dot_columns(loop, lanes)
    packs = _needs_packing(loop) or bool(dot_columns)
    is_direct = len(loop.body) == len(loop.stores) == 1 and loop.stores[0].access.strides[-1] == 1 and not depth.folds
    lines = k_block or depth.length
    return scheduled(
        loop,
        Gemm(
            panel,
            k_block,
            packs,
            dot_columns,
            skips_zeros,
            "operands" if target.prefetches_operands and not is_cached else None,
            is_direct,
        ),
        packed=lines * panel * packs,
        transposed=(lines + lanes) * dot_columns,
        sums=rows * panel * bool(k_block),
    )


def with_product_axes(loop: Loop) -> Loop:
    """End the loop with the product's rows and columns, with as many of its other axes as possible among the rows."""
    if folds := _dot(loop).attr.folds:
        return loop if volume(folds[0].shape) != 1 else with_unit_axis(loop, len(loop.shape) - 1)
    loop = collapsed(loop, spared=1)
    has_rows = len(loop.shape) > 1 and _dot(loop).accesses[1].strides[-2] == 0
    return loop if has_rows else with_unit_axis(loop, len(loop.shape) - 1)


def _dot(loop: Loop) -> Instr:
    assert loop.dot is not None
    return loop.dot


def _for_many_rows(loop: Loop, target: Target, has_rival: bool) -> tuple[Step, ...]:
    """`has_rival` says that another schedule takes the runs with few rows."""
    *copies, general = _with_left_transposed(loop)
    side, paired = _gradient_side(loop, target), as_paired(loop, target)
    direct = (*copies, as_gemm(general, target, side))
    spares = spare_sizes(loop)[has_rival:]
    unknown = [size for size in spares if isinstance(size, Dim)]
    if paired is None or len(unknown) > 1:
        return direct
    if side == "right":
        return unless_sparse(paired, direct, unknown[0] if unknown else 0)
    return (If(unknown[0], (paired,), direct),) if unknown else (paired,)


def _for_few_rows(loop: Loop, target: Target) -> tuple[int, Product] | None:
    """A schedule that reads the right operand once, where it lies, and the most rows for which that is best."""
    dot, (rows, columns) = _dot(loop), loop.shape[-2:]
    depth, across, capacity = dot.attr, dot.accesses[1].strides[-1], costs.cached_elements(target, dot.dtype)
    size = depth.length * columns
    is_large = may_exceed(size, capacity) and may_exceed(columns, costs.WIDEST_STRIP)
    if depth.folds or not (isinstance(rows, int) or (is_large and isinstance(size, int))):
        return None  # a second kernel is worth compiling only for what looks like a weight
    schedule: Streamed | Dots
    if across == 1 and is_large:
        most = min(costs.STREAMED_ROWS, estimate(depth.length) // costs.DEPTH_FOR_A_STREAMED_ROW)
        schedule = Streamed(capacity := costs.streamed_sums(target, dot.dtype))
    elif across != 1 and depth.left_stride == depth.right_stride == 1:
        most, schedule = costs.DOT_ROWS, Dots(capacity := costs.DOT_ROWS * 4 * costs.WIDEST_STRIP)
    else:
        return None
    return None if isinstance(rows, int) and rows > most else (most, scheduled(loop, schedule, sums=capacity))


def _k_block(loop: Loop, target: Target) -> int:
    """How much of its depth a product sums at a time: equal parts, and whole channels if it has patches."""
    depth: Depth = _dot(loop).attr
    taps = depth.patches.taps if depth.patches else 1
    is_brief = depth.patches and not may_exceed(loop.shape[-2], costs.FEW_FILTERS)
    deepest = costs.L1_K_BLOCK if is_brief and not may_exceed(taps, costs.L1_K_BLOCK) else costs.deepest_k_block(target)
    if not may_exceed(depth.length, deepest) or not isinstance(taps, int) or taps > deepest:
        return 0
    deepest -= deepest % taps
    if not isinstance(depth.length, int):
        return deepest
    blocks = -(-depth.length // deepest)
    return -(-depth.length // (blocks * taps)) * taps


def _dot_columns(loop: Loop, lanes: int) -> int:
    (rows, columns), depth = loop.shape[-2:], _dot(loop).attr
    if not isinstance(columns, int) or depth.left_stride != 1 or not may_exceed(rows, costs.ROWS_WORTH_PACKING):
        return 0
    rest = 0 if depth.is_packed else columns % lanes
    return rest if 8 * rest <= 5 * lanes and may_exceed(depth.length, costs.DEPTH_FOR_A_DOT_COLUMN * rest) else 0


def _needs_packing(loop: Loop) -> bool:
    """Rows that lie far apart compete for the same cache sets, which matters only if they are read many times."""
    dot = _dot(loop)
    is_spread = may_exceed(dot.attr.right_stride, costs.WIDEST_STRIP)
    return dot.accesses[1].strides[-1] != 1 or (is_spread and may_exceed(loop.shape[-2], costs.ROWS_WORTH_PACKING))


def _gradient_side(loop: Loop, target: Target) -> Literal["left", "right"] | None:
    """Backward passes multiply by transposed matrices, as in `g @ w.T` and `x.T @ g`."""
    dot = _dot(loop)
    (left, right), depth = dot.accesses, dot.attr
    if len(loop.shape) != 2 or not _needs_packing(loop) or _dot_columns(loop, costs.lanes(target, dot.dtype)):
        return None
    if not all(may_exceed(size, costs.WORTH_SEARCHING - 1) for size in (*loop.shape, depth.length)):
        return None
    if (depth.left_stride, depth.right_stride) == (1, 1):
        return "left"
    return "right" if (left.strides[0], right.strides[1]) == (1, 1) else None


def _with_left_transposed(loop: Loop) -> Iterator[Loop]:
    """Steps of the depth that lie far apart would miss the cache for every panel, so a wide product copies them."""
    dot = _dot(loop)
    (left, right), depth = dot.accesses, dot.attr
    is_far = isinstance(depth.left_stride, int) and depth.left_stride >= costs.FAR_STRIDE and left.strides == (1, 0)
    if is_far and all(may_exceed(size, costs.WORTH_TRANSPOSING - 1) for size in (depth.length, loop.shape[1])):
        shape = loop.shape[0], depth.length
        dense = Access(Buffer("temporary", dot.dtype, volume(shape)), 0, dense_strides(shape))
        yield copy_loop(shape, left._replace(strides=(1, depth.left_stride)), dense)
        operands = dense._replace(strides=(depth.length, 0)), right
        loop = loop.with_dot(dot._replace(accesses=operands, attr=depth._replace(left_stride=1)))
    yield loop
