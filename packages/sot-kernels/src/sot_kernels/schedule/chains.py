"""Finding the loops that make and use the scores of an attention, and that can take turns on a tile of its rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from sot_kernels.ir.sizes import Shape, Size, dense_strides, estimate, inner_product, quotient, volume
from sot_kernels.loops.fusion import must_precede
from sot_kernels.loops.steps import Buffer, Depth, Instr, Loop, Lowered
from sot_kernels.schedule.tiling import count_users, local_buffers


class Chain(NamedTuple):
    leading: Shape  # the batch and then the rows, with which every loop begins
    loops: list[Loop]
    row_lengths: dict[Buffer, Size]  # of the buffers that no other step needs
    crossing: list[Loop]  # the products that sum over the rows, and so begin with only the batch


class Found(NamedTuple):
    chain: Chain
    steps: int  # that it spans, with those that must now go before it or after it
    before: list[Lowered]
    after: list[Lowered]


def find_chain(steps: Sequence[Lowered], users: Counter[Buffer]) -> Found | None:
    """From a product that makes scores, to the last product that reads anything of their size."""
    first = steps[0]
    assert isinstance(first, Loop)
    members, crossing, before, after = [first], list[Loop](), list[Lowered](), list[Lowered]()
    scores, found = set(first.writes), None
    for count, step in enumerate(steps[1:], 2):
        is_late = any(must_precede(other, step) for other in after)
        is_dependent = is_late or any(must_precede(member, step) for member in (*members, *crossing))
        if is_late or not isinstance(step, Loop) or not _belongs(step, first, scores, is_dependent):
            (after if is_dependent else before).append(step)
            continue
        weighs = step.dot is not None and any(access.buffer in scores for access in step.dot.accesses)
        (crossing if weighs and _crosses(step, scores) else members).append(step)
        if not weighs:
            scores |= step.writes
        elif any(member.reduced for member in members) and (chain := _as_chain(members, crossing, users)):
            found = Found(chain, count, list(before), list(after))
            if all(buffer in chain.row_lengths for buffer in scores if buffer.role == "temporary"):
                break
    return found


def _belongs(loop: Loop, first: Loop, scores: set[Buffer], is_dependent: bool) -> bool:
    """A backward pass has two products of the scores' shape: it makes them again, and their gradient."""
    if is_dependent or loop.dot is None or first.dot is None:
        return bool(loop.reads & scores)
    shapes = [(volume(x.shape), x.shape[-1:]) for x in (loop, first)]
    return shapes[0] == shapes[1] and first.dot.attr.length != first.shape[-1]


def _crosses(loop: Loop, scores: set[Buffer]) -> bool:
    assert loop.dot is not None
    return len(loop.shape) > 1 and (loop.dot.accesses[1].buffer in scores or loop.dot.attr.left_stride != 1)


def _as_chain(members: Sequence[Loop], crossing: Sequence[Loop], users: Counter[Buffer]) -> Chain | None:
    """None, unless each row of each loop needs only the same row of the loops before it."""
    leading = members[0].shape[:-1]
    prefixes = [_prefix(loop, volume(leading)) for loop in members]
    batches = [loop.shape[:-2] for loop in crossing]
    # Loops may spell the batch in different axes, so cut it wherever any of them does.
    ends = sorted(
        {volume(prefix[:n]) for prefix in (*prefixes, *batches) for n in range(len(prefix) + 1)}, key=estimate
    )
    lengths = [quotient(outer, inner) for inner, outer in pairwise(ends)]
    leading = tuple(length for length in lengths if length is not None)
    if not all(prefixes) or len(leading) != len(lengths):
        return None
    loops = [_split(loop, prefix, ends, leading) for loop, prefix in zip(members, prefixes, strict=True)]
    if not all(loop.dot is None or _is_product_of_rows(loop, len(leading)) for loop in loops):
        return None
    inside = count_users(loops)
    shared = [buffer for loop in loops for buffer in loop.writes if inside[buffer] > 1 or buffer in loop.reads]
    local = local_buffers(loops, users - count_users(crossing))
    row_lengths = {buffer: _row_length(loops, buffer, leading) for buffer in (*shared, *local)}
    if not all(row_lengths.values()) or not loops[0].writes & set(local):
        return None
    crossing = [_split(loop, batch, ends, leading) for loop, batch in zip(crossing, batches, strict=True)]
    chain = Chain(leading, loops, {buffer: row_lengths[buffer] for buffer in local}, crossing)
    return chain if all(_sums_over_rows(loop, chain) for loop in crossing) else None


def _prefix(loop: Loop, rows: Size) -> Shape:
    """The first axes of a loop, if they are not reduced and have so many points."""
    kept = min(loop.reduced, default=len(loop.shape))
    prefixes = () if loop.is_scatter else (loop.shape[:n] for n in range(1, kept + 1))
    return next((prefix for prefix in prefixes if volume(prefix) == rows), ())


def _split(loop: Loop, prefix: Shape, ends: Sequence[Size], leading: Shape) -> Loop:
    for axis in reversed(range(len(prefix))):
        start, stop = (ends.index(volume(prefix[:n])) for n in (axis, axis + 1))
        loop = loop.split(axis, leading[start:stop])
    return loop


def _is_product_of_rows(loop: Loop, rank: int) -> bool:
    assert loop.dot is not None
    (left, right), depth = loop.dot.accesses, loop.dot.attr
    is_plain = not (depth.patches or depth.folds or depth.packing) and len(loop.shape) == rank + 1
    return is_plain and right.strides[-2] == 0 and left.strides[-1] == 0


def _sums_over_rows(loop: Loop, chain: Chain) -> bool:
    """Whether a product's depth is the chain's rows, and an operand that the chain makes is all that they share."""
    assert loop.dot is not None
    depth: Depth = loop.dot.attr
    if (*loop.shape[:-2], depth.length) != chain.leading or any(depth[3:]):
        return False
    written = {buffer for member in chain.loops for buffer in member.writes}
    for axis, access, step in zip((-2, -1), loop.dot.accesses, depth[1:3], strict=True):
        length = chain.row_lengths.get(access.buffer, 0) if access.buffer else 0
        walk = access.offset, loop.shape[axis], *access.strides[:-2], step, access.strides[axis]
        is_whole = walk == (0, length, *dense_strides((*chain.leading, length)))
        if access.strides[-3 - axis] != 0 or (access.buffer in written and not is_whole):
            return False
    epilogue = loop.with_dot(Instr("const", loop.dot.dtype))
    others = count_users(other for other in (*chain.loops, *chain.crossing) if other is not loop)
    return not epilogue.reads & written and not loop.writes & others.keys()


def _row_length(loops: Sequence[Loop], buffer: Buffer, leading: Shape) -> Size:
    """`n`, if row `i` of every loop touches only the elements from `i * n` up to `(i + 1) * n`. Otherwise 0."""
    length, rank = quotient(buffer.length, volume(leading)) or 0, len(leading)
    for loop in loops:
        if buffer in loop.gathered or (loop.dot and loop.dot.accesses[1].buffer is buffer):
            return 0
        for access in (access for access in loop.accesses if access.buffer is buffer):
            shape, strides = loop.shape[rank:], access.strides[rank:]
            if loop.dot and access == loop.dot.accesses[0]:
                shape, strides = (*shape, loop.dot.attr.length), (*strides, loop.dot.attr.left_stride)
            room = length - access.offset - inner_product((size - 1 for size in shape), strides)
            is_inside = all(isinstance(x, int) and x >= 0 for x in (access.offset, *strides, room - 1))
            if not is_inside or access.strides[:rank] != dense_strides((*leading, length))[:rank]:
                return 0
    return length
