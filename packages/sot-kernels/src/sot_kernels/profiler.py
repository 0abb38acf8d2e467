"""The time of each outermost step of a program, beside the arithmetic and the memory that it stands for."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sot_kernels.compiler import Executable
from sot_kernels.ir.primitives import DTYPES, PRIMITIVES
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import estimate, resolve, volume
from sot_kernels.ir.values import Value
from sot_kernels.loops.steps import Buffer, Loop
from sot_kernels.runtime.jit import Code
from sot_kernels.runtime.thread_pool import Team
from sot_kernels.schedule.flash import Flash
from sot_kernels.schedule.parallel import THREADS
from sot_kernels.schedule.plan import SIZE_FUNCTIONS, For, If, Let, Step, walk
from sot_kernels.schedule.printing import headline
from sot_kernels.target import Target

_LAP = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class Timing(NamedTuple):
    headline: str
    origins: list[Hashable]  # of the values that it computes, the costliest first
    seconds: float
    flops: int  # of its products, as they are scheduled
    nbytes: int  # that it reads or writes, each once, scratch apart


class Profiler:
    """Run `executable`, from one thread, and then `take` the timings."""

    def __init__(self, program: Program, target: Target | None = None, team: Team | None = None) -> None:
        self._laps: list[tuple[int, float]] = []
        laps = self._laps
        lap = _LAP(lambda position: laps.append((position, time.perf_counter())))
        code = Code(ctypes.cast(lap, ctypes.c_void_p).value or 0, (lap,))
        self.executable = Executable(program, target or Target.host(), team, code)
        self._steps = list(walk(self.executable.steps))
        self._outermost = _outermost(self.executable.steps)
        self._origins = _origins(self._outermost)
        self._tallies: dict[Hashable, tuple[int, int]] = {}

    def take(self, sizes: Mapping[str, int]) -> list[Timing]:
        """The steps of the last run, which had these sizes."""
        seconds: dict[int, float] = {}
        for (position, start), (_, end) in itertools.pairwise(self._laps):
            if id(self._steps[position]) in self._origins:
                outer = position  # the turns of a recurrence count as that one step
                seconds[outer] = 0
            if seconds and position >= 0:
                seconds[outer] += end - start
        self._laps.clear()
        return [self._timing(self._steps[position], spent, sizes) for position, spent in seconds.items()]

    def _timing(self, step: Step, seconds: float, sizes: Mapping[str, int]) -> Timing:
        if (key := (id(step), *sizes.values())) not in self._tallies:
            self._tallies[key] = _tally(step, sizes)
        loops = [inner for inner in walk([step]) if isinstance(inner, Loop)]
        name = (
            headline(max(loops, key=lambda x: (bool(x.dot), estimate(x.work))))
            if loops
            else type(step).__name__.lower()
        )
        name = name if len(loops) < 2 else f"{len(loops)} loops in turn, such as {name}"
        return Timing(name, self._origins[id(step)], seconds, *self._tallies[key])


def _outermost(steps: Sequence[Step]) -> list[Step]:
    return [
        x for step in steps for x in (_outermost([*step.then, *step.otherwise]) if isinstance(step, If) else [step])
    ]


def _origins(steps: Sequence[Step]) -> dict[int, list[Hashable]]:
    """A step computes what it stores, and all that lies between that and other stored values."""
    stored = {buffer.value for step in steps for buffer in step.reads if buffer.role != "scratch"}
    origins: dict[int, list[Hashable]] = {}
    following: list[Hashable] = []
    for step in reversed(steps):
        pending = [x.value for x in step.writes if x.value is not None and x.role != "scratch"]
        computed = set(pending)
        while pending:
            fresh = set(pending.pop().operands) - stored - computed
            computed |= fresh
            pending += fresh
        values = sorted((x for x in computed if x.origin and x.op != "param"), key=lambda x: x.serial)
        found = [x.origin for x in (*sorted(values, key=_rank)[:1], *values)]
        following = origins[id(step)] = list(dict.fromkeys(found)) or following  # it prepares the next one's operands
    return origins


def _rank(value: Value) -> tuple[int, bool]:
    primitive = PRIMITIVES[value.op]
    return -len(value.operands[primitive.addressed]), primitive.is_view


def _tally(step: Step, sizes: Mapping[str, int]) -> tuple[int, int]:
    flops, touched = 0, Counter[Buffer]()
    for loop, known, times in _runs([step], {**sizes, str(THREADS): 1}, 1):
        depth = resolve(loop.dot.attr.length, known) if loop.dot else 0
        flops += 2 * (2 if isinstance(loop, Flash) else depth) * resolve(volume(loop.shape), known) * times
        for access in set(loop.accesses):
            if access.buffer and access.buffer.role != "scratch":
                moving = volume(n for n, stride in zip(loop.shape, access.strides, strict=True) if stride != 0)
                is_operand = loop.dot and access in loop.dot.accesses
                is_whole = (is_operand and (loop.patches or loop.dot.attr.folds)) if loop.dot else False
                count = access.buffer.length if is_whole else moving * (depth if is_operand else 1)
                touched[access.buffer] += resolve(count, known) * times
    return flops, sum(min(n, resolve(x.length, sizes)) * DTYPES[x.dtype].itemsize for x, n in touched.items())


def _runs(steps: Sequence[Step], sizes: Mapping[str, int], times: int) -> Iterator[tuple[Loop, Mapping[str, int], int]]:
    """Each loop, with the sizes that it sees and how often. The first turn of a `For` stands for all but the last."""
    for step in steps:
        if isinstance(step, Let):
            sizes = {
                **sizes,
                str(step.name): SIZE_FUNCTIONS[step.function](*(resolve(x, sizes) for x in step.operands)),
            }
        elif isinstance(step, If):
            holds = isinstance(step.condition, Buffer) or resolve(step.condition, sizes) >= 0
            yield from _runs(step.then if holds else step.otherwise, sizes, times)
        elif isinstance(step, For):
            starts = range(0, resolve(step.extent, sizes), step.step)
            for some in filter(None, (starts[:-1], starts[-1:])):
                yield from _runs(step.body, {**sizes, str(step.start): some[0]}, times * len(some))
        elif isinstance(step, Loop):
            yield step, sizes, times
