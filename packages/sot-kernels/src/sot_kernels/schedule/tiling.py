"""Row-by-row fusion: a reduction and the loops around it take turns on a few rows, as in a softmax or a norm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import Size, inner_product, may_exceed, volume
from sot_kernels.loops.steps import Access, Band, Buffer, Check, Loop, Step
from sot_kernels.schedule.axes import transposed_axis
from sot_kernels.schedule.flattening import idle_share

_BAND_ELEMENTS = 4096  # a few operands of this size fit in a first-level cache
_SMALL_LOOP = 32768  # elements that stay in the cache without help
_USUAL_ROW = 128  # stands in for a length that is not known yet


def form_bands(steps: Sequence[Loop | Check]) -> list[Step]:
    groups: list[list[Loop] | Check] = []
    for step in steps:
        group = groups[-1] if groups else None
        if isinstance(step, Loop) and isinstance(group, list) and (joined := _in_rows_of(group, step)):
            group.append(joined)
        else:
            groups.append([step] if isinstance(step, Loop) else step)
    users = Counter(buffer for step in steps for buffer in step.reads | step.writes)
    return [g if isinstance(g, Check) else g[0] if len(g) == 1 else _band(g, users) for g in groups]


def _in_rows_of(group: Sequence[Loop], loop: Loop) -> Loop | None:
    """The loop with the group's rows as its first axis, if it may run band by band with the group."""
    leader = group[0]
    if leader.is_scatter or transposed_axis(leader) is not None or not (leader.reduced or idle_share(leader)):
        return None
    if 0 in leader.reduced or not may_exceed(volume(leader.shape), _SMALL_LOOP):
        return None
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
    length = loop.shape[0]
    if length == rows:
        return loop
    if not isinstance(length, int) or not isinstance(rows, int) or length % rows:
        return None
    inner = length // rows
    split = loop.map_accesses(lambda a: a._replace(strides=(a.strides[0] * inner, *a.strides)))
    return replace(split, shape=(rows, inner, *loop.shape[1:]), reduced=frozenset(axis + 1 for axis in loop.reduced))


def _row_length(loops: Sequence[Loop], buffer: Buffer) -> Size | None:
    """`n`, if row `i` of every loop touches only the elements from `i * n` up to `(i + 1) * n` of the buffer."""
    lengths = set()
    for loop in loops:
        if any(i.op == "load" and i.args and i.accesses[0].buffer is buffer for i in loop.body):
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


def _band(loops: Sequence[Loop], users: Counter[Buffer]) -> Band:
    width = volume(loops[0].shape[1:])
    height = max(1, _BAND_ELEMENTS // (width if isinstance(width, int) else _USUAL_ROW))
    inside = Counter(buffer for loop in loops for buffer in loop.reads | loop.writes)
    local = {}
    for buffer in sorted({buffer for loop in loops for buffer in loop.writes}, key=lambda buffer: buffer.serial):
        if buffer.role == "temporary" and inside[buffer] == users[buffer]:
            local[buffer] = Buffer("scratch", buffer.dtype, height * (_row_length(loops, buffer) or 0))

    def shrink(access: Access) -> Access:
        return access._replace(buffer=local[access.buffer]) if access.buffer in local else access

    return Band(tuple(loop.map_accesses(shrink) for loop in loops), height)
