"""Which products use Winograd's inner product, and in what blocks. `codegen/paired_tiles.py` explains the method."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence

from sot_kernels.ir.sizes import Size, may_exceed
from sot_kernels.loops.steps import Access, Body, Buffer, Depth, Instr, Loop, Store
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import If, Paired, Product, Step
from sot_kernels.target import Target

LANES = 16
PAIRED_ROWS, PAIRED_PANEL = 6, 48  # of a tile: 18 sums leave registers for two steps of each operand, and their sums
PAIRED_GROUP = 6  # steps of the depth that a tile takes together

# The first rows of a scaled panel. A scaled row has the first two, in a vector before its elements.
Header = enum.IntEnum("Header", "OFFSET SCALE NORM", start=0)


def as_paired(loop: Loop, target: Target) -> Product | None:
    """None, unless that beats the direct way. The loop ends with the product's rows and columns."""
    assert loop.dot is not None
    depth: Depth = loop.dot.attr
    (left, right), (rows, columns) = loop.dot.accesses, loop.shape[-2:]
    if not target.has_idle_adders or loop.dot.dtype != "float32" or depth.patches or depth.folds:
        return None
    is_readable = (
        depth.packing.precision == "float32" if depth.packing else 1 in (right.strides[-1], depth.right_stride)
    )
    if not is_readable or depth.is_packed or 1 not in (left.strides[-2], depth.left_stride):
        return None
    if right.strides[-1] != 1 and not depth.packing and not may_exceed(rows, costs.ROWS_FOR_TURNING):
        return None
    if not all(may_exceed(spare, -1) for spare in spare_sizes(loop)):
        return None
    row_block = _block(rows, costs.PAIRED_ROW_BLOCK, PAIRED_ROWS)
    k_block = _block(depth.length, costs.paired_k_block(target, row_block + 2 * PAIRED_PANEL), PAIRED_GROUP)
    column_block = _block(columns, costs.PAIRED_COLUMN_BLOCK, PAIRED_PANEL)
    pitch = LANES + k_block + -k_block % (3 * LANES)
    scratch = {
        "rows": (row_block + 1) * pitch,
        "panel": (k_block + len(Header)) * PAIRED_PANEL,
        "packed": k_block * PAIRED_PANEL,
        "sums": row_block * column_block * may_exceed(depth.length, k_block),
    }
    buffers = tuple((name, Buffer("scratch", "float32", length)) for name, length in scratch.items() if length)
    schedule = Paired(row_block, column_block, k_block, pitch)
    return Product(loop.shape, loop.body, loop.stores, schedule=schedule, scratch=buffers)


def spare_sizes(loop: Loop) -> list[Size]:
    """By how much a product's rows, columns and depth exceed the least that are worth pairing."""
    assert loop.dot is not None
    return [n - least for n, least in zip((*loop.shape[-2:], loop.dot.attr.length), costs.WORTH_PAIRING, strict=True)]


def unless_sparse(paired: Product, direct: Sequence[Step], spare: Size) -> tuple[Step, ...]:
    """For `x.T @ g`. The direct way leaves out the rows of zeros in `g`, so a few columns of that are sampled first.

    It is also taken if `spare` is negative.
    """
    right, depth = paired.product.accesses[1], paired.product.attr
    count, flag, body = Buffer("temporary", "int64", 1), Buffer("temporary", "bool", 1), Body()
    zero = body.add(Instr("const", "float32", attr=bytes(4)))
    samples = (Access(right.buffer, right.offset + column, (depth.right_stride,)) for column in range(0, LANES, 3))
    tests = [body.add(Instr("eq", "bool", (body.add(Instr("load", "float32", (), (x,))), zero))) for x in samples]
    is_zero = functools.reduce(lambda a, b: body.add(Instr("and", "bool", (a, b))), tests)
    total = Store(Access(count, 0, (0,)), body.add(Instr("cast", "int64", (is_zero,))), "add")
    counting = Loop((depth.length,), body.finish(), (total,), frozenset({0}))
    body = Body()
    share, limit, room, none = (
        body.add(Instr("index", "int64", accesses=(Access(None, size, (0,)),)))
        for size in (costs.SPARSE_GRADIENT, depth.length, spare, 0)
    )
    zeros = body.add(Instr("mul", "int64", (body.add(Instr("load", "int64", (), (total.access,))), share)))
    tests = [body.add(Instr("lt", "bool", (zeros, limit))), body.add(Instr("le", "bool", (none, room)))]
    verdict = Store(Access(flag, 0, (0,)), body.add(Instr("and", "bool", tuple(tests))))
    return counting, Loop((1,), body.finish(), (verdict,)), If(flag, (paired,), tuple(direct))


def _block(length: Size, most: int, granule: int) -> int:
    """The length of equal parts, each of whole granules."""
    granules = most // granule
    return granule * (costs.even_part(-(-length // granule), granules) if isinstance(length, int) else granules)
