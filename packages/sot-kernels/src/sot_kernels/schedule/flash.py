"""Softmax attention as one kernel, with a running maximum and sum, as in FlashAttention.

The kernel declines a run with a score or a value that is huge or not finite, or with a row that is wholly masked by
infinities. The loops that it stands for then run after all, and give such corners their exact meaning.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sot_kernels.ir.sizes import Size, may_exceed, volume
from sot_kernels.loops.steps import Access, Body, Buffer, Instr, Loop, Store, copy_loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import ordered
from sot_kernels.schedule.plan import If, Nest, Step
from sot_kernels.schedule.softmax import Logits, add_tree
from sot_kernels.target import Target


@dataclass(frozen=True, kw_only=True)
class Flash(Loop):
    """A tile of queries attends to all the keys. The axes are the queries, the keys and the width of a head.

    The body loads the queries, the keys, the values, and the largest magnitudes of the last two. The rest of it, if
    any, computes the bias. The first store is the result, and the second is cleared if the kernel declines.
    """

    scale: float
    bias: int | None


def may_flash(loop: Loop) -> bool:
    """Whether a product could be the scores of an attention that repays the kernel."""
    if loop.dot is None or loop.dot.dtype != "float32" or len(loop.shape) < 2:
        return False
    is_large = may_exceed(volume(loop.shape), costs.FLASH_SCORES) and may_exceed(loop.shape[-2], costs.FLASH_QUERIES)
    return is_large and not may_exceed(loop.dot.attr.length, costs.WIDEST_FLASH_HEAD)


def as_flash(first: Loop, last: Loop, logits: Logits, exactly: Sequence[Step], target: Target) -> list[Step] | None:
    """`first` and `last` are the two products, with the same axes but for their columns."""
    (*batch, rows, keys), width = first.shape, _dot(first).attr.length
    is_plain = len(last.body) == len(last.stores) == 1 and last.stores[0].access.strides[-1] == 1
    if not is_plain or last.shape[-1] != width or _dot(first).attr.left_stride != 1:
        return None
    flag, nest = Access(Buffer("temporary", "bool", 1), 0, (0,)), Nest("flash")
    # Tiles read up to a few keys past the last.
    packed = [Buffer("scratch", "float32", (keys + costs.TILE_ROWS) * width) for _ in range(2)]
    peaks = [Buffer("scratch", "float32", 1) for _ in packed]
    body = Body()
    with nest.points(tuple(batch)) as point:
        scores, result = first.at(point), last.at(point)
        (queries, k), v = _dot(scores).accesses, _dot(result).accesses[1]
        walks = (k.strides[-1], _dot(scores).attr.right_stride), (_dot(result).attr.right_stride, v.strides[-1])
        for source, strides, buffer in zip((k, v), walks, packed, strict=True):
            nest.steps.append(copy_loop((keys, width), source._replace(strides=strides), Access(buffer, 0, (width, 1))))
        nest.steps.append(_largest_magnitudes(packed, peaks, keys * width))
        with nest.tiles(rows, costs.panel_width(target, "float32")) as (top, count):
            loads = [
                _by_query(queries, 1),
                *(Access(buffer, 0, (0, width, 1)) for buffer in packed),
                *(Access(buffer, 0, (0, 0, 0)) for buffer in peaks),
            ]
            for access in loads:
                body.add(Instr("load", "float32", (), (access,)))
            bias = None if logits.bias is None else add_tree(body, _placed(logits.bias, first, point))
            stores = Store(_by_query(result.stores[0].access, 1), 0), Store(flag._replace(strides=(0, 0, 0)), 0)
            tile = Flash((count, keys, width), body.finish(), stores, scale=logits.scale, bias=bias)
            nest.steps.append(tile.map_accesses(lambda access: access.moved(0, top)))
    hopeful = Loop((1,), (Instr("const", "bool", attr=b"\1"),), (Store(flag, 0),))
    assert flag.buffer is not None
    return [hopeful, nest.finish(), If(flag.buffer, (), tuple(exactly))]


def _dot(loop: Loop) -> Instr:
    assert loop.dot is not None
    return loop.dot


def _by_query(access: Access, across: Size) -> Access:
    return access._replace(strides=(access.strides[0], 0, across))


def _placed(tree: Instr, loop: Loop, point: Sequence[Size]) -> Instr:
    """An expression of the scores' axes, at one point of the batch, and with one more axis for the width."""
    accesses = list(tree.accesses)
    for axis, index in enumerate(point):
        accesses = [access.moved(axis, index) for access in accesses]
    rank = len(loop.shape)
    accesses = [access._replace(strides=(*(*access.strides, 0)[rank - 2 : rank], 0)) for access in accesses]
    return tree._replace(args=tuple(_placed(arg, loop, point) for arg in tree.args), accesses=tuple(accesses))  # type: ignore[arg-type,misc]


def _largest_magnitudes(sources: Sequence[Buffer], results: Sequence[Buffer], length: Size) -> Loop:
    body = Body()
    loads = (body.add(Instr("load", "float32", (), (Access(buffer, 0, (1,)),))) for buffer in sources)
    sizes = [body.add(Instr("abs", "float32", (load,))) for load in loads]
    stores = tuple(Store(Access(buffer, 0, (0,)), size, "max") for buffer, size in zip(results, sizes, strict=True))
    return ordered(Loop((length,), body.finish(), stores, frozenset({0})))
