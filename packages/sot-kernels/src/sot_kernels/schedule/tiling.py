"""Tiles of rows: a reduction and the loops after it take turns on a few rows, as in a softmax or a norm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import Size, estimate, inner_product, may_exceed, quotient, volume
from sot_kernels.loops.steps import Access, Buffer, Loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import collapsed, rows_summed_together, transposed_axis, vector_axis
from sot_kernels.schedule.flattening import idle_share
from sot_kernels.schedule.plan import Nest, Step


def tile_rows(steps: Sequence[Step], users: Counter[Buffer]) -> list[Step]:
    """`users` counts the steps of the whole program that touch each buffer."""
    groups: list[list[Loop] | Step] = []
    for step in steps:
        group = groups[-1] if groups else None
        if isinstance(step, Loop) and isinstance(group, list) and (joined := _in_rows_of(group, step)):
            group.append(joined)
        else:
            groups.append([step] if isinstance(step, Loop) else step)
    return [(g[0] if len(g) == 1 else _tiled(g, users)) if isinstance(g, list) else g for g in groups]


def count_users(steps: Iterable[Step]) -> Counter[Buffer]:
    return Counter(buffer for step in steps for buffer in step.reads | step.writes)


def local_buffers(loops: Sequence[Loop], users: Counter[Buffer]) -> list[Buffer]:
    """What these loops write, and no other step needs."""
    inside = count_users(loops)
    written = sorted({buffer for loop in loops for buffer in loop.writes}, key=lambda buffer: buffer.serial)
    return [x for x in written if x.role in ("temporary", "scratch") and inside[x] == users[x]]


def _in_rows_of(group: Sequence[Loop], loop: Loop) -> Loop | None:
    """The loop with the group's rows as its first axis, if it may run tile by tile with the group."""
    leader = group[0]
    if leader.is_scatter or transposed_axis(leader) is not None or not (leader.reduced or idle_share(leader)):
        return None
    if 0 in leader.reduced or not may_exceed(volume(leader.shape), costs.SMALL_LOOP):
        return None
    if vector_axis(leader) == 0 and (rows_summed_together(leader) or _height(leader) < costs.WIDEST_STRIP):
        return None  # as in a sum of columns, where a tile would not fill the vectors
    if loop.dot or loop.is_scatter or transposed_axis(loop) is not None:
        return None
    if 0 in loop.reduced or not any(loop.reads & (other.reads | other.writes) for other in group):
        return None
    cut = _cut(loop, leader.shape[0])
    if cut is None:
        return None
    members = [*group, cut]
    written = {buffer for member in members for buffer in member.writes}
    return cut if all(_row_length(members, buffer) is not None for buffer in written) else None


def _cut(loop: Loop, rows: Size) -> Loop | None:
    if loop.shape[0] == rows:
        return loop
    inner = quotient(loop.shape[0], rows)
    return None if inner is None else loop.split(0, (rows, inner))


def _row_length(loops: Sequence[Loop], buffer: Buffer) -> Size | None:
    """`n`, if row `i` of every loop touches only the elements from `i * n` up to `(i + 1) * n` of the buffer."""
    lengths = set()
    for loop in loops:
        if buffer in loop.gathered:
            return None
        for access in loop.accesses:
            if access.buffer is buffer:
                if not _stays_in_row(loop, access):
                    return None
                lengths.add(access.strides[0])
    return lengths.pop() if len(lengths) == 1 else None


def _stays_in_row(loop: Loop, access: Access) -> bool:
    row, *strides = access.strides
    room = row - access.offset - inner_product((size - 1 for size in loop.shape[1:]), strides)
    is_forward = all(isinstance(step, int) and step >= 0 for step in (access.offset, *strides))
    return is_forward and isinstance(room, int) and room > 0


def _height(leader: Loop) -> int:
    return max(1, costs.ROW_TILE_ELEMENTS // estimate(volume(leader.shape[1:])))


def _tiled(loops: Sequence[Loop], users: Counter[Buffer]) -> Step:
    height = _height(loops[0])
    local = {x: Buffer("scratch", x.dtype, height * (_row_length(loops, x) or 0)) for x in local_buffers(loops, users)}
    nest = Nest("row")
    with nest.tiles(loops[0].shape[0], height) as (first, rows):

        def moved(access: Access) -> Access:
            return access._replace(buffer=local[access.buffer]) if access.buffer in local else access.moved(0, first)

        parts = (replace(loop.map_accesses(moved), shape=(rows, *loop.shape[1:])) for loop in loops)
        nest.steps += (part if part.reduced else collapsed(part) for part in parts)
    return nest.finish()
