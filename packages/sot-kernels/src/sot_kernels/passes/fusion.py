"""Merging loops of one shape that touch the same memory. A matrix product gains its epilogue this way too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sot_kernels.passes.loops import Body, Buffer, Check, Loop

_LOOK_BACK = 24  # steps: keeps the pass linear
_MOST_ACCESSES = 24  # beyond this, addresses no longer fit in registers
_MOST_COST = 400


def fuse(steps: Sequence[Loop | Check]) -> list[Loop | Check]:
    fused: list[Loop | Check] = []
    for step in steps:
        if isinstance(step, Loop) and (partner := _partner(fused, step)):
            position, earlier = partner
            fused[position] = _merged(earlier, step)
        else:
            fused.append(step)
    return _without_dead_stores(fused)


def _partner(steps: Sequence[Loop | Check], loop: Loop) -> tuple[int, Loop] | None:
    """The nearest earlier loop that this one can move up to and join."""
    touched = loop.reads | loop.writes
    for position in reversed(range(len(steps))[-_LOOK_BACK:]):
        earlier = steps[position]
        if isinstance(earlier, Check):
            if any(buffer.role == "param" for buffer in loop.writes):
                return None
        elif _is_worthwhile(earlier, loop) and _is_legal(earlier, loop):
            return position, earlier
        if earlier.writes & touched or earlier.reads & loop.writes:
            return None
    return None


def _is_worthwhile(first: Loop, second: Loop) -> bool:
    if first.shape != second.shape:
        return False
    shared = set(first.accesses) & set(second.accesses)
    return (
        any(access.buffer and (0 not in access.strides) for access in shared)
        and len({*first.accesses, *second.accesses}) <= _MOST_ACCESSES
        and first.cost + second.cost <= _MOST_COST
    )


def _is_legal(first: Loop, second: Loop) -> bool:
    if second.dot or (first.dot and second.reduced) or len({first.reduced, second.reduced} - {frozenset()}) > 1:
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


def _without_dead_stores(steps: Sequence[Loop | Check]) -> list[Loop | Check]:
    needed: set[Buffer | None] = set()
    kept: list[Loop | Check] = []
    for step in reversed(steps):
        needed.update(buffer for buffer in step.writes if buffer.role != "temporary")
        if isinstance(step, Check):
            kept.append(step)
        elif stores := tuple(store for store in step.stores if store.access.buffer in needed):
            kept.append(replace(step, stores=stores))
        needed.update(step.reads)
    return kept[::-1]
