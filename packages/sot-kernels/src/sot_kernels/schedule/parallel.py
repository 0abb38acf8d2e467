"""Which steps threads divide, into how many parts, and where they wait.

No sum is ever divided, so results depend neither on how many threads there are nor on which one claims a part.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import Size, dim, may_exceed, volume
from sot_kernels.loops.steps import Buffer, Loop, Sort
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import transposed_axis, vector_axis
from sot_kernels.schedule.plan import Depthwise, For, Gemm, If, Indirect, Let, Packed, Product, Stencil, Step, walk
from sot_kernels.schedule.tiling import count_users

THREADS = dim("@threads")  # of this run. An `If` may ask, provided that both branches give the same bits.

_MOST_PENDING = 8  # steps that may be under way together: keeps the pass linear


def parallelize(steps: Sequence[Step], work: Size) -> list[Step]:
    return list(map(_marked, steps) if may_exceed(work, costs.WORK_WORTH_WAKING) else steps)


def granule(loop: Loop) -> int:
    """Threads take multiples of this many rows, which keeps their vectors whole."""
    return costs.WIDEST_STRIP if 0 in (vector_axis(loop), transposed_axis(loop), len(loop.shape) - 1) else 1


def is_shared(step: Step) -> bool:
    """Whether threads divide it, or something in it."""
    return any(isinstance(inner, Loop | For | Sort) and inner.is_parallel for inner in walk([step]))


def part_size(step: Step) -> tuple[Size, int]:
    """A measure of a step's work, and how much of that is worth a part. Each thread has one part in any case.

    More parts even out the load, but some schedules prepare an operand anew for each.
    """
    if isinstance(step, For):
        loop = step
        while loop.inner and all(isinstance(inner, Let) for inner in loop.body[:-1]):
            loop = loop.inner
        return 0 if loop.inner else costs.PARTS_EACH << 16, 1
    if isinstance(step, Product) and isinstance(step.schedule, Gemm):
        return volume(step.shape[:-2]) * step.shape[-1], step.schedule.panel * costs.PANELS_EACH
    if isinstance(step, Product) and not isinstance(step.schedule, Packed | Stencil | Indirect | Depthwise):
        return 0, 1
    assert isinstance(step, Loop | Sort)
    return step.work, costs.WORK_WORTH_A_PART


def waits(steps: Sequence[Step], overlap: Callable[[Buffer, Buffer], bool]) -> Iterator[bool]:
    """For each step, whether all those before it must be done first. The first thread does serial ones in order."""
    pending: list[tuple[bool, list[Buffer], list[Buffer]]] = []
    for step in steps:
        reads, writes = ([x for x in some if x.role != "scratch"] for some in (step.reads, step.writes))
        earlier = [
            (old, new) for is_serial, old, new in pending if step.is_parallel or is_shared(step) or not is_serial
        ]
        must_wait = len(earlier) > _MOST_PENDING or any(
            overlap(a, b)
            for old_reads, old_writes in earlier
            for some, others in ((writes, [*old_reads, *old_writes]), (reads, old_writes))
            for a in some
            for b in others
        )
        yield must_wait
        pending = [*pending * (not must_wait), (not (step.is_parallel or is_shared(step)), reads, writes)]


def _marked(step: Step) -> Step:
    if isinstance(step, If):
        return If(step.condition, tuple(map(_marked, step.then)), tuple(map(_marked, step.otherwise)))
    if isinstance(step, For) and step.is_independent:
        return replace(step, is_parallel=True)
    if isinstance(step, For) and _can_change_hands(step):
        return replace(step, body=tuple(map(_marked, step.body)))
    if isinstance(step, Loop | Sort) and may_exceed(step.work, costs.WORK_WORTH_DIVIDING) and _is_divisible(step):
        return replace(step, is_parallel=True)
    return step


def _can_change_hands(loop: For) -> bool:
    """Scratch stays with its thread, and a late thread would read a later turn's flag."""
    has_flags = any(isinstance(step, If) and isinstance(step.condition, Buffer) for step in walk(loop.body))
    return not has_flags and all(users == 1 for x, users in count_users(loop.body).items() if x.role == "scratch")


def _is_divisible(loop: Loop | Sort) -> bool:
    if isinstance(loop, Sort | Product):
        return isinstance(loop, Product) or may_exceed(loop.rows, 1)
    adds_rows_up = 0 in loop.reduced or (loop.is_scatter and loop.stores[0].access.strides[0] == 0)
    return not adds_rows_up and may_exceed(loop.shape[0], granule(loop))
