"""Using only the first lanes of a vector."""

from __future__ import annotations

from collections.abc import Iterator

from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.ir.sizes import Size
from sot_kernels.target import Target


def lane_mask(fn: Function, lanes: int, count: Int) -> Reg:
    if isinstance(count, int):
        return fn.vector([int(lane < count) for lane in range(lanes)], "i1")
    return fn.vector(range(lanes), "i32") < count.convert("trunc", "i32")


def fewest_lanes(lanes: int, length: Size, least: int = 4) -> int:
    """A narrower vector, if one covers the length."""
    while isinstance(length, int) and lanes >= 2 * max(length, least):
        lanes //= 2
    return lanes


def store_masks(target: Target, mask: Reg | None, count: Int) -> Iterator[Reg | None]:
    """The mask of the first `count` lanes. Where that is slow to store under, a branch for full vectors comes first."""
    if mask is None or isinstance(count, int) or target.has_cheap_masks:
        yield mask
        return
    for condition, needed in ((count >= mask.lanes, None), (count < mask.lanes, mask)):
        with mask.fn.when(condition):
            yield needed


def store_first(target: Target, place: Reg, vector: Reg, mask: Reg | None, count: Int) -> None:
    """Store the first `count` lanes, which are those of `mask`."""
    if mask is None or isinstance(count, Reg) or target.has_cheap_masks:
        for needed in store_masks(target, mask, count):
            place.store(vector, needed)
        return
    done, count = 0, min(count, vector.lanes)
    while done < count:
        piece = 1 << (count - done).bit_length() - 1
        part = vector.lane(done) if piece == 1 else vector.shuffled(range(done, done + piece))
        place.at(done, vector.kind).store(part)
        done += piece
