"""Memory planning: buffers whose lifetimes do not overlap share addresses in one arena.

The largest buffers are placed first. In the order of time, a small result that lives long would take the place that a
large temporary has just left, and each turn of an unrolled loop would need a new one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from sot_kernels.ir.sizes import Dim, estimate
from sot_kernels.loops.steps import Buffer, Check, Loop
from sot_kernels.schedule.plan import If, Step, walk
from sot_kernels.target import ALIGNMENT

_Lifetimes: TypeAlias = Mapping[Buffer, range]


@dataclass(frozen=True)
class Arena:
    """Buffers of constant size come first. After them are slots, each as large as the largest of its buffers."""

    offsets: dict[Buffer, int]
    constant_bytes: int
    slots: list[list[Buffer]]

    def nbytes(self, **sizes: int) -> int:
        needs = ([x.nbytes.resolve(sizes) for x in slot if isinstance(x.nbytes, Dim)] for slot in self.slots)
        return self.constant_bytes + sum(_aligned(max(slot)) for slot in needs)

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        if a in self.offsets and b in self.offsets:
            return all(self.offsets[x] < self.offsets[y] + estimate(y.nbytes) for x, y in ((a, b), (b, a)))
        return a is b or self._slot_of.get(a, -1) == self._slot_of.get(b, -2)

    @cached_property
    def _slot_of(self) -> dict[Buffer, int]:
        return {buffer: number for number, slot in enumerate(self.slots) for buffer in slot}


def plan_arena(steps: Sequence[Step], role: Literal["temporary", "scratch"] = "temporary") -> Arena:
    lifetimes: dict[Buffer, range] = {}
    for time, step in enumerate(steps):
        for buffer in step.reads | step.writes:
            if buffer.role == role:
                lifetimes[buffer] = range(lifetimes[buffer].start if buffer in lifetimes else time, time + 1)
    # A thread that comes late must take the same branches as the others did.
    flags = {x.flag if isinstance(x, Check) else x.condition for x in walk(steps) if isinstance(x, Check | If)}
    lifetimes |= {x: range(life.start, len(steps) + 1) for x, life in lifetimes.items() if x in flags}
    hosts: dict[Buffer, Buffer] = {}
    for time, step in enumerate(steps):
        for old, new in _overwritable(step) if isinstance(step, Loop) else ():
            host = hosts.get(old, old)
            if {host, new} <= lifetimes.keys() and lifetimes[host].stop - 1 == time == lifetimes[new].start:
                hosts[new], lifetimes[host] = host, range(lifetimes[host].start, lifetimes.pop(new).stop)
    # Sets have no stable order, and the plan must be the same in every process.
    order = sorted(lifetimes, key=lambda buffer: (-estimate(buffer.nbytes), lifetimes[buffer].start, buffer.serial))
    constant = {buffer: _aligned(nbytes) for buffer in order if isinstance(nbytes := buffer.nbytes, int)}
    offsets = _lowest_offsets(constant, lifetimes)
    end = max((offsets[buffer] + nbytes for buffer, nbytes in constant.items()), default=0)
    slots = _shared_slots([buffer for buffer in order if buffer not in constant], lifetimes)
    slot_of = {buffer: slot for slot in slots for buffer in slot}
    for buffer, host in hosts.items():
        if host in offsets:
            offsets[buffer] = offsets[host]
        else:
            slot_of[host].append(buffer)
    return Arena(offsets, end, slots)


def _overwritable(loop: Loop) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of a buffer that the loop reads and one that may take its place, since each element is read only there."""
    if loop.reduced or loop.is_scatter:
        return
    taken = {*loop.gathered, *(access.buffer for access in (loop.dot.accesses if loop.dot else ()))}
    for store in loop.stores:
        new = store.access.buffer
        for old in (access.buffer for access in loop.accesses):
            if old and new and old not in taken | loop.writes and (old.dtype, old.length) == (new.dtype, new.length):
                places = {access[1:] for access in loop.accesses if access.buffer in (old, new)}
                if len(places) == 1:
                    taken.add(old)
                    yield old, new
                    break


def _lowest_offsets(sizes: Mapping[Buffer, int], lifetimes: _Lifetimes) -> dict[Buffer, int]:
    """Put each buffer in the lowest gap that is free for all of its lifetime."""
    placed = np.zeros((len(sizes), 4), np.int64)  # start and end in the arena, then in time
    for count, (buffer, nbytes) in enumerate(sizes.items()):
        life, others = lifetimes[buffer], placed[:count]
        offset = 0
        for start, end in sorted(others[(others[:, 2] < life.stop) & (others[:, 3] > life.start), :2].tolist()):
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        placed[count] = offset, offset + nbytes, life.start, life.stop
    return dict(zip(sizes, placed[:, 0].tolist(), strict=True))


def _shared_slots(buffers: Sequence[Buffer], lifetimes: _Lifetimes) -> list[list[Buffer]]:
    """Put each buffer in the first slot that is free for all of its lifetime."""
    slots: list[list[Buffer]] = []
    busy: list[int] = []  # for each slot, a bit for each step
    for buffer in buffers:
        times = (1 << lifetimes[buffer].stop) - (1 << lifetimes[buffer].start)
        slot = next((slot for slot, taken in enumerate(busy) if not taken & times), len(slots))
        if slot == len(slots):
            slots.append([])
            busy.append(0)
        slots[slot].append(buffer)
        busy[slot] |= times
    return slots


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
