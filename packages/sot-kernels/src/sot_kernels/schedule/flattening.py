"""Costly loops over short rows, such as 20 classes, which would leave many lanes idle.

Such a loop could walk all its rows as one long axis, but for a few cheap parts: a value for each row, the number of a
column, a sum along the row. Those parts move into loops of their own, before and after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import dense_strides, may_exceed, volume
from sot_kernels.loops.steps import Access, Body, Buffer, Instr, Loop, Store
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import collapsed, vector_axis

_LANES = 16  # of the widest target


def flatten(loop: Loop) -> Iterable[Loop]:
    return _split(loop) if _pays(loop) else [loop]


def idle_share(loop: Loop) -> float:
    """The fraction of the lanes that is idle, if the loop has many short rows."""
    if loop.dot or len(loop.shape) < 2 or vector_axis(loop) != len(loop.shape) - 1:
        return 0
    rows, length = loop.shape[-2:]
    if not isinstance(length, int) or length > costs.SHORT_ROW or not may_exceed(rows, costs.MANY_SHORT_ROWS):
        return 0
    return 1 - length / (length + -length % _LANES)


def _pays(loop: Loop) -> bool:
    if loop.is_scan or loop.is_scatter or loop.gathered:
        return False
    if idle_share(loop) * loop.cost <= costs.COST_OF_A_PASS:
        return False
    early = _early(loop)
    cost = sum(instr.cost for position, instr in enumerate(loop.body) if position not in early)
    return idle_share(loop) * cost > costs.COST_OF_A_PASS


def _is_flat(loop: Loop, access: Access) -> bool:
    return access.strides[-2] == loop.shape[-1] * access.strides[-1]


def _early(loop: Loop) -> set[int]:
    """The instructions that move before the flat loop: those that need the row or column, and their cheap readers."""
    readers: list[set[int]] = [set() for _ in loop.body]
    for position, instr in enumerate(loop.body):
        for arg in instr.args:
            readers[arg].add(position)
    early: set[int] = set()
    for position, instr in enumerate(loop.body):
        args = [arg for arg in instr.args if loop.body[arg].op != "const"]
        follows = bool(args) and all(arg in early and readers[arg] == {position} for arg in args)
        if (follows and instr.cost < costs.COST_OF_A_PASS) or not all(_is_flat(loop, x) for x in instr.accesses):
            early.add(position)
    return early


def _split(loop: Loop) -> Iterator[Loop]:
    def staged(position: int) -> Store:
        buffer = Buffer("temporary", loop.body[position].dtype, volume(loop.shape))
        return Store(Access(buffer, 0, dense_strides(loop.shape)), position)

    early, last = _early(loop), len(loop.shape) - 1
    keeps_rows = (last in loop.reduced) != (last - 1 in loop.reduced)
    late = [store for store in loop.stores if not _is_flat(loop, store.access) or (store.combine and keeps_rows)]
    read = {arg for position, instr in enumerate(loop.body) if position not in early for arg in instr.args}
    before = {position: staged(position) for position in sorted(early & {*read, *(s.value for s in loop.stores)})}
    after = {store.value: staged(store.value) for store in late}
    if before:
        yield _flat_part(loop, list(before.values()), {})
    yield _flat_part(loop, [*(store for store in loop.stores if store not in late), *after.values()], before)
    if late:
        yield _flat_part(loop, late, after)


def _flat_part(loop: Loop, stores: Sequence[Store], known: Mapping[int, Store]) -> Loop:
    return collapsed(part_of(loop, stores, known))


def part_of(loop: Loop, stores: Sequence[Store], known: Mapping[int, Store]) -> Loop:
    """The loop that does only these stores. It loads each instruction in `known` from that instruction's store."""
    needed = {store.value for store in stores}
    for position in reversed(range(len(loop.body))):
        if position in needed and position not in known:
            needed.update(loop.body[position].args)
    body = Body()
    moved: dict[int, int] = {}
    for position in sorted(needed):
        instr = loop.body[position]
        if position in known:
            moved[position] = body.add(Instr("load", instr.dtype, (), (known[position].access,)))
        else:
            moved[position] = body.add(instr._replace(args=tuple(moved[arg] for arg in instr.args)))
    reduced = loop.reduced if any(store.combine for store in stores) else frozenset()
    stores = tuple(store._replace(value=moved[store.value]) for store in stores)
    return replace(loop, body=body.finish(), stores=stores, reduced=reduced)
