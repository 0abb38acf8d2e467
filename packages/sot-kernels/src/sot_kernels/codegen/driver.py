"""The function that runs a whole program: it lays out the arena and calls the kernels in turn."""

from __future__ import annotations

import copy
import enum
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.codegen.kernels import as_call
from sot_kernels.codegen.lookahead import Lookahead
from sot_kernels.codegen.nest import computed
from sot_kernels.codegen.pool import ALIGNMENT
from sot_kernels.codegen.team import Share
from sot_kernels.ir.sizes import Dim, Size, dim
from sot_kernels.loops.steps import Access, Band, Buffer, Check, Loop, Step
from sot_kernels.schedule.arena import Arena, plan_arena
from sot_kernels.schedule.axes import collapsed
from sot_kernels.schedule.parallel import WORK_WORTH_A_TEAM, granule
from sot_kernels.target import Target

_LARGEST_STACK_ARENA = 4096
# Beyond this, LLVM takes seconds to keep the sizes in registers, which would save microseconds between the calls.
_MOST_STEPS_TIMES_SIZES = 3000
_FIRST, _ROWS = dim("first row of this call"), dim("rows of this call")


class Status(enum.IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2


class SizeReader:
    """Computes sizes from an array of int64 that holds the named ones."""

    def __init__(self, array: Reg, names: Sequence[str]) -> None:
        self._named = {name: array.at(position, "i64").load("i64") for position, name in enumerate(names)}

    def __call__(self, size: Size) -> Int:
        return computed(size, self._named)

    def knowing(self, more: Mapping[str, Reg]) -> SizeReader:
        reader = copy.copy(self)
        reader._named = {**self._named, **more}
        return reader


def emit_measure(names: Sequence[str], nonnegative: Sequence[Dim], wanted: Sequence[Size]) -> Function:
    """`i32 measure(i64* sizes, i64* results)`: test the conditions on sizes, and compute the wanted ones."""
    fn = Function("i32", ["ptr", "ptr"])
    size = SizeReader(fn.parameters[0], names)
    for condition in nonnegative:
        with fn.when(fn.reg(size(condition)) < 0):
            fn.ret(Status.CHECK_FAILED)
    for position, entry in enumerate(wanted):
        fn.parameters[1].at(position, "i64").store(size(entry))
    fn.ret(Status.DONE)
    return fn


class _Offsets:
    """Where the buffers of an arena start, in bytes."""

    def __init__(self, fn: Function, arena: Arena, size: SizeReader) -> None:
        self.end: Int = arena.constant_bytes
        self.starts: dict[Buffer, Int] = dict(arena.offsets)
        for slot in arena.slots:
            self.starts |= dict.fromkeys(slot, self.end)
            largest = functools.reduce(fn.maximum, map(size, dict.fromkeys(buffer.nbytes for buffer in slot)))
            self.end += (largest + (ALIGNMENT - 1)) & -ALIGNMENT


class Driver:
    """`i32 run(ptr* buffers, i64* sizes)`, in `fn`. It calls the pool's functions, and those named in `kernels`.

    If some steps are shared, it is `task` that calls the kernels, and each thread of a team runs that.
    """

    def __init__(self, steps: Sequence[Step], names: Sequence[str], target: Target) -> None:
        self.fn = fn = Function("i32", ["ptr", "ptr"])
        self.kernels: dict[Loop, str] = {}
        self.task: Function | None = None
        size = SizeReader(fn.parameters[1], names)
        arenas = plan_arena(steps, "temporary"), plan_arena(steps, "scratch")
        members: Int = 1
        if any(step.is_shared for step in steps):
            self.task = Function("i32", ["ptr", "ptr", "ptr", "i64", "i64"])
            is_long = fn.reg(size(sum(step.work for step in steps))) > WORK_WORTH_A_TEAM
            members = is_long.select(fn.call("team_size", "i32").convert("zext", "i64"), 1)
        for function in filter(None, (fn, self.task)):
            function.is_optimised = len(steps) * len(names) <= _MOST_STEPS_TIMES_SIZES
        common, private = (_Offsets(fn, arena, size).end for arena in arenas)
        nbytes = common + members * private
        is_pooled = isinstance(nbytes, Reg) or nbytes > _LARGEST_STACK_ARENA
        memory = fn.call("acquire", "ptr", nbytes) if is_pooled else fn.stack("i8", nbytes)
        if is_pooled:
            with fn.when(memory.eq(0)):
                fn.ret(Status.OUT_OF_MEMORY)

        def leave(status: Int) -> None:
            if is_pooled:
                fn.call("release", "void", memory)
            fn.ret(status)

        if self.task is None:
            _Calls(self.kernels, size, arenas, fn.parameters[0], memory, Share()).emit(steps, leave, target)
            return
        leave(fn.call("together", "i32", fn.symbol("task"), members, *fn.parameters, memory))
        buffers, sizes, memory, *share = self.task.parameters
        _Calls(self.kernels, SizeReader(sizes, names), arenas, buffers, memory, Share(*share)).emit(
            steps, self.task.ret, target
        )


class _Calls:
    """What one thread does. The first does the steps that are not shared, while the others wait."""

    def __init__(
        self,
        kernels: dict[Loop, str],
        size: SizeReader,
        arenas: Sequence[Arena],
        buffers: Reg,
        memory: Reg,
        share: Share,
    ) -> None:
        self.fn, self._kernels, self._size, self._buffers, self._share = buffers.fn, kernels, size, buffers, share
        common, private = (_Offsets(self.fn, arena, size) for arena in arenas)
        own = memory.at(common.end + share.member * private.end)
        self._places = {"temporary": (memory, common.starts), "scratch": (own, private.starts)}

    def emit(self, steps: Sequence[Step], leave: Callable[[Int], None], target: Target) -> None:
        self._lookahead = Lookahead(self.fn, target, steps, self._size, self._start)
        stages = itertools.groupby(steps, lambda step: id(step) if step.is_shared or isinstance(step, Check) else 0)
        for position, (is_for_all, stage) in enumerate(stages):
            member, members = self._share.member, self._share.members
            if position and isinstance(members, Reg):
                with self.fn.when(members > 1):
                    self.fn.call("barrier", "void")
            with self.fn.when(member.eq(0)) if isinstance(member, Reg) and not is_for_all else nullcontext():
                for step in stage:
                    self._step(step, leave)
        leave(Status.DONE)

    def _step(self, step: Step, leave: Callable[[Int], None]) -> None:
        if isinstance(step, Check):
            with self.fn.when(self._start(step.flag).load("i8").eq(0)):
                leave(Status.CHECK_FAILED)
        elif isinstance(step, Band):
            self._band(step)
        elif step.is_shared and not step.dot:
            start, stop = self._share.of(self.fn, self._size(step.shape[0]), granule(step))
            self._call_on_rows(replace(step, is_shared=False), start, stop - start)
        elif self._lookahead.cursor and self._lookahead.suits(step):
            self._lookahead.prepare(step, self.fn.reg(self._share.members).eq(1))
            self._call(replace(step, looks_ahead=True), self._size, self._lookahead.cursor)
        else:
            self._call(step, self._size)

    def _band(self, band: Band) -> None:
        length = band.loops[0].shape[0]
        is_even = isinstance(length, int) and length % band.height == 0
        start, stop = (self._share if band.is_shared else Share()).of(self.fn, self._size(length), band.height)
        with self.fn.loop(stop, start, band.height) as first:
            rows = band.height if is_even else self.fn.minimum(stop - first, band.height)
            for loop in band.loops:
                self._call_on_rows(loop, first, rows)

    def _call_on_rows(self, loop: Loop, first: Int, rows: Int) -> None:
        def moved(access: Access) -> Access:
            is_local = access.buffer and access.buffer.role == "scratch"
            return access if is_local else access._replace(offset=access.offset + _FIRST * access.strides[0])

        part = replace(loop.map_accesses(moved), shape=(rows if isinstance(rows, int) else _ROWS, *loop.shape[1:]))
        size = self._size.knowing({str(_FIRST): self.fn.reg(first), str(_ROWS): self.fn.reg(rows)})
        self._call(part if loop.reduced else collapsed(part), size)

    def _call(self, loop: Loop, size: SizeReader, *cursor: Reg) -> None:
        def argument(place: Access) -> Int:
            offset = size(place.offset)
            return self._start(place.buffer).at(offset, IN_MEMORY[place.buffer.dtype]) if place.buffer else offset

        call = as_call(loop)
        name = self._kernels.setdefault(call.kernel, f"kernel{len(self._kernels)}")
        share = (self._share.member, self._share.members) if loop.is_shared else ()
        self.fn.call(name, "void", *map(argument, call.places), *cursor, *map(size, call.sizes), *share)

    def _start(self, buffer: Buffer) -> Reg:
        if buffer.role in self._places:
            memory, starts = self._places[buffer.role]
            return memory.at(starts[buffer])
        return self._buffers.at(buffer.position, "ptr").load("ptr")
