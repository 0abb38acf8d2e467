"""Which products use Winograd's inner product, and in what blocks. `codegen/paired_tiles.py` explains the method."""

from __future__ import annotations

from sot_kernels.ir.sizes import Size, estimate, may_exceed
from sot_kernels.loops.steps import Buffer, Depth, Loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import PAIRED_GROUP
from sot_kernels.schedule.plan import Paired, Product
from sot_kernels.target import Target

_HEADER_ROWS = 3  # of a scaled panel


def as_paired(loop: Loop, target: Target) -> Product | None:
    """None, unless that beats the direct way. The loop ends with the product's rows and columns."""
    assert loop.dot is not None
    depth: Depth = loop.dot.attr
    sizes = rows, columns, steps = *loop.shape[-2:], depth.length
    if (
        not costs.has_idle_adders(target)
        or loop.dot.dtype != "float32"
        or depth.patches
        or depth.folds
        or depth.is_packed
    ):
        return None
    if not all(may_exceed(size, least - 1) for size, least in zip(sizes, costs.WORTH_PAIRING, strict=True)):
        return None
    lanes, (height, vectors) = costs.lanes(target, "float32"), costs.PAIRED_TILE
    panel = vectors * lanes
    row_block = _block(rows, costs.PAIRED_ROW_BLOCK, height)
    k_block = _block(steps, costs.paired_k_block(target, row_block), PAIRED_GROUP)
    is_deep = may_exceed(steps, k_block)
    column_block = _block(columns, costs.PAIRED_COLUMN_BLOCK, panel)
    pitch = lanes + k_block + -k_block % (3 * lanes)
    tiles = min(estimate(rows), row_block) // height
    lines_ahead = next(
        (n for n in range(1, vectors) if vectors % n == 0 and n * tiles >= PAIRED_GROUP * vectors), vectors
    )
    scratch = {
        "rows": (row_block + height) * pitch,
        "panel": (k_block + _HEADER_ROWS) * panel,
        "packed": k_block * panel,
        "sums": row_block * column_block * is_deep,
    }
    buffers = tuple((name, Buffer("scratch", "float32", length)) for name, length in scratch.items() if length)
    schedule = Paired(height, panel, row_block, column_block, k_block, pitch, lines_ahead)
    return Product(loop.shape, loop.body, loop.stores, schedule=schedule, scratch=buffers)


def _block(length: Size, most: int, granule: int) -> int:
    """The length of equal parts, each of whole granules."""
    granules = most // granule
    return granule * (costs.even_part(-(-length // granule), granules) if isinstance(length, int) else granules)
