"""Planning the arena: temporaries whose lives do not overlap share a slot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sot_kernels.ir.sizes import Dim, Size
from sot_kernels.loops.steps import Buffer, Step


@dataclass(frozen=True)
class Arena:
    slot_bytes: list[Size]
    slots: dict[Buffer, int]


def plan_arena(steps: Sequence[Step], role: Literal["temporary", "scratch"] = "temporary") -> Arena:
    lives: dict[Buffer, tuple[int, int]] = {}
    for time, step in enumerate(steps):
        # Sets have no stable order, and the plan should be the same in every process.
        for buffer in sorted(step.reads | step.writes, key=lambda buffer: buffer.serial):
            if buffer.role == role:
                lives[buffer] = (lives.get(buffer, (time,))[0], time)
    births, deaths = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in lives.items():
        births[first].append(buffer)
        deaths[last].append(buffer)

    arena = Arena([], {})
    free: list[int] = []
    for time in range(len(steps)):
        for buffer in births[time]:
            arena.slots[buffer] = _claim(arena.slot_bytes, free, buffer.nbytes)
        free += [arena.slots[buffer] for buffer in deaths[time]]
    return arena


def _claim(slot_bytes: list[Size], free: list[int], need: Size) -> int:
    """Take the free slot nearest in size, growing it if need be. Among equals the newest is warmest."""
    ratios = {slot: ratio for slot in reversed(free) if (ratio := _ratio(slot_bytes[slot], need))}
    if not ratios:
        slot_bytes.append(need)
        return len(slot_bytes) - 1
    slot = min(ratios, key=lambda slot: max(ratios[slot], 1 / ratios[slot]))
    free.remove(slot)
    if ratios[slot] < 1:
        slot_bytes[slot] = need
    return slot


def _ratio(a: Size, b: Size) -> float | None:
    """`a / b`, if that is the same whatever the sizes turn out to be."""
    if isinstance(a, Dim) and isinstance(b, Dim):
        p, q = a.terms[0][1], b.terms[0][1]
        return p / q if a * q == b * p and p * q > 0 else None
    return a / b if isinstance(a, int) and isinstance(b, int) else None
