"""Merging loops of one shape that touch the same memory. A matrix product gains its epilogue this way too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Protocol

from sot_kernels.ir.sizes import estimate, may_exceed
from sot_kernels.loops.steps import Body, Buffer, Check, Loop, Lowered
from sot_kernels.transforms.liveness import is_large

_LOOK_BACK = 24  # steps: keeps the pass linear
_MOST_ACCESSES = 24  # beyond this, addresses no longer fit in registers
_MOST_COST = 400
_SHORT_PIECE = 64  # elements


def fuse(steps: Sequence[Lowered]) -> list[Lowered]:
    fusion = _Fusion(steps)
    for step in steps:
        fusion.unread.subtract(step.reads)
        fusion.append(step)
    return _without_dead_stores(fusion.steps)


class _Fusion:
    def __init__(self, steps: Sequence[Lowered]) -> None:
        self.steps: list[Lowered] = []
        self.unread = Counter(buffer for step in steps for buffer in step.reads)  # by steps that are still to come

    def append(self, step: Lowered, following: Sequence[Lowered] = ()) -> None:
        if not isinstance(step, Loop) or not self._hoist(step, following):
            self.steps.append(step)

    def _hoist(self, loop: Loop, following: Sequence[Lowered]) -> bool:
        """Merge the loop into the nearest earlier one that it can move up to.

        Smaller loops that it waits for move up with it, as a batch norm's factors pass the convolution before it.
        """
        steps = self.steps
        carried: list[Loop] = []
        passed: list[Lowered] = []
        for position in reversed(range(len(steps))[-_LOOK_BACK:]):
            earlier = steps[position]
            if any(must_precede(earlier, later) for later in carried):
                is_needed = True
            elif isinstance(earlier, Loop) and _is_worthwhile(earlier, loop) and _is_legal(earlier, loop):
                if self._raises_peak(loop, passed, following):
                    return False
                steps[position:] = carried
                self.append(_merged(earlier, loop), [*passed, *following])  # together they may suit a third
                steps += passed
                return True
            else:
                is_needed = must_precede(earlier, loop)
            if not is_needed:
                passed.insert(0, earlier)
            elif isinstance(earlier, Loop) and len(earlier.shape) < len(loop.shape):
                carried.insert(0, earlier)
            else:
                return False
        return False

    def _raises_peak(self, loop: Loop, passed: Sequence[Lowered], following: Sequence[Lowered]) -> bool:
        """Whether the loop's results would live beside large buffers that were dead before it ran."""
        later = {buffer for step in following for buffer in step.reads}
        skipped = {buffer for step in passed for buffer in step.reads}

        def is_dead(buffer: Buffer) -> bool:
            return not self.unread[buffer] and buffer not in later

        def weight(buffers: Iterable[Buffer]) -> int:
            return sum(estimate(x.nbytes) for x in buffers if x.role == "temporary" and is_large(x.nbytes))

        if not weight(filter(is_dead, skipped - loop.reads)):
            return False
        # A loop that stores part of a buffer, as into a concatenation, shares that buffer with the other turns.
        whole = {s.access.buffer for s in loop.stores if s.access.buffer and (s.overwrites or s.combine)}
        return weight(filterfalse(is_dead, whole)) > weight(filter(is_dead, loop.reads - skipped))


class Touching(Protocol):
    @property
    def reads(self) -> set[Buffer]: ...

    @property
    def writes(self) -> set[Buffer]: ...


def must_precede(earlier: Touching, later: Touching) -> bool:
    if isinstance(earlier, Check) and any(buffer.role == "param" for buffer in later.writes):
        return True
    return bool(earlier.writes & later.reads or earlier.writes & later.writes or earlier.reads & later.writes)


def _is_worthwhile(first: Loop, second: Loop) -> bool:
    if first.shape != second.shape or any(loop.is_scan or loop.is_scatter for loop in (first, second)):
        return False
    shared = set(first.accesses) & set(second.accesses)
    axes = first.reduced & second.reduced or range(len(first.shape))
    return (
        (any(x.buffer and all(x.strides[axis] != 0 for axis in axes) for x in shared) or _share_rows(first, second))
        and len({*first.accesses, *second.accesses}) <= _MOST_ACCESSES
        and first.cost + second.cost <= _MOST_COST
    )


def _share_rows(first: Loop, second: Loop) -> bool:
    """Whether they store short pieces of the same rows, as in a concatenation of channels."""
    if len(first.shape) < 2 or may_exceed(first.shape[-1], _SHORT_PIECE) or first.dot:
        return False
    places = [
        {(s.access.buffer, s.access.strides) for s in loop.stores if not s.overwrites} for loop in (first, second)
    ]
    return any(strides[-1] == 1 and strides[-2] != first.shape[-1] for _, strides in places[0] & places[1])


def _is_legal(first: Loop, second: Loop) -> bool:
    if second.dot or (first.dot and second.reduced) or len({first.reduced, second.reduced} - {frozenset()}) > 1:
        return False
    if first.patches and not all(map(first.patches.suits_epilogue, second.accesses)):
        return False
    # What one loop writes, the other may touch only at the same point.
    for writer, reader in ((first, second), (second, first)):
        for store in writer.stores:
            for instr in reader.body:
                for access in instr.accesses:
                    if access.buffer is store.access.buffer and (
                        access != store.access or store.combine or not instr.is_plain_load
                    ):
                        return False
    return not any(store.overwrites and store.access.buffer in first.writes for store in second.stores)


def _merged(first: Loop, second: Loop) -> Loop:
    body = Body(first.body)
    forwarded = {store.access: store.value for store in first.stores}
    moved: list[int] = []
    for instr in second.body:
        if instr.is_plain_load and instr.accesses[0] in forwarded:
            moved.append(forwarded[instr.accesses[0]])
        else:
            moved.append(body.add(instr._replace(args=tuple(moved[arg] for arg in instr.args))))
    stores = (*first.stores, *(store._replace(value=moved[store.value]) for store in second.stores))
    return Loop(first.shape, body.finish(), stores, first.reduced | second.reduced)


def _without_dead_stores(steps: Sequence[Lowered]) -> list[Lowered]:
    needed: set[Buffer | None] = set()
    kept: list[Lowered] = []
    for step in reversed(steps):
        needed.update(buffer for buffer in step.writes if buffer.role != "temporary")
        if not isinstance(step, Loop):
            kept.append(step)
        elif stores := tuple(store for store in step.stores if store.access.buffer in needed):
            kept.append(step if len(stores) == len(step.stores) else replace(step, stores=stores))
        needed.update(step.reads)
    return kept[::-1]
