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
from sot_kernels.codegen.threads import Share, ceil_div
from sot_kernels.ir.sizes import Dim, Size, dim
from sot_kernels.loops.steps import Access, Buffer, Check, Loop, Repeat
from sot_kernels.schedule import costs
from sot_kernels.schedule.arena import ALIGNMENT, Arena, plan_arena
from sot_kernels.schedule.axes import collapsed
from sot_kernels.schedule.lookahead import looks_ahead
from sot_kernels.schedule.parallel import granule
from sot_kernels.schedule.plan import For, If, Let, Product, Step, walk

_LARGEST_STACK_ARENA = 4096
# A larger driver is not optimised: LLVM would take seconds to save microseconds between its calls.
_MOST_STEPS_TIMES_SIZES = 3000
_FIRST, _ROWS = dim("first row of this call"), dim("rows of this call")
_SIZE_FUNCTIONS: dict[str, Callable[[Function, Int, Int], Int]] = {
    "min": Function.minimum,
    "max": Function.maximum,
    "floordiv": lambda _, a, b: a // b,
}


class Status(enum.IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2


class SizeReader:
    """Computes sizes from an array of int64 that holds the named ones."""

    def __init__(self, array: Reg, names: Sequence[str]) -> None:
        self._fn = array.fn
        self._named = {name: array.at(position, "i64").load("i64") for position, name in enumerate(names)}

    def __call__(self, size: Size) -> Int:
        return computed(size, self._named)

    def knowing(self, more: Mapping[Dim, Int]) -> SizeReader:
        reader = copy.copy(self)
        reader._named = {**self._named, **{str(name): self._fn.reg(size) for name, size in more.items()}}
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

    If some steps are parallel, it is `task` that calls the kernels, and each thread runs that. If it `is_timed`, it
    calls `lap(i64)` as each outermost step begins, with that step's position in `walk(steps)`, and with -1 at the end.
    """

    def __init__(self, steps: Sequence[Step], names: Sequence[str], work: Size, is_timed: bool = False) -> None:
        self.fn = fn = Function("i32", ["ptr", "ptr"])
        self.kernels: dict[Loop, str] = {}
        self.task: Function | None = None
        size = SizeReader(fn.parameters[1], names)
        arenas = plan_arena(steps, "temporary"), plan_arena(steps, "scratch")
        threads: Int = 1
        if any(isinstance(step, Loop | For) and step.is_parallel for step in walk(steps)):
            self.task = Function("i32", ["ptr", "ptr", "ptr", "i64", "i64"])
            is_long = fn.reg(size(work)) > costs.WORK_WORTH_WAKING
            threads = is_long.select(fn.call("thread_count", "i32").convert("zext", "i64"), 1)
        for function in filter(None, (fn, self.task)):
            function.is_optimised = len(steps) * len(names) <= _MOST_STEPS_TIMES_SIZES
        common, private = (_Offsets(fn, arena, size).end for arena in arenas)
        nbytes = common + threads * private
        is_pooled = isinstance(nbytes, Reg) or nbytes > _LARGEST_STACK_ARENA
        memory = fn.call("acquire", "ptr", nbytes) if is_pooled else fn.stack("i8", nbytes)
        if is_pooled:
            with fn.when(memory.eq(0)):
                fn.ret(Status.OUT_OF_MEMORY)

        def leave(status: Int) -> None:
            if is_timed:
                fn.call("lap", "void", fn.reg(-1))
            if is_pooled:
                fn.call("release", "void", memory)
            fn.ret(status)

        laps = {id(step): position for position, step in enumerate(walk(steps))} if is_timed else {}
        if self.task is None:
            _Calls(self.kernels, size, arenas, fn.parameters[0], memory, Share(), leave).emit(steps, size, laps)
            return
        leave(fn.call("fork_join", "i32", fn.symbol("task"), threads, *fn.parameters, memory))
        buffers, sizes, memory, *share = self.task.parameters
        size = SizeReader(sizes, names)
        _Calls(self.kernels, size, arenas, buffers, memory, Share(*share), self.task.ret).emit(steps, size, laps)


class _Calls:
    """What one thread does. The first does the steps that are not parallel, while the others wait."""

    def __init__(
        self,
        kernels: dict[Loop, str],
        size: SizeReader,
        arenas: Sequence[Arena],
        buffers: Reg,
        memory: Reg,
        share: Share,
        leave: Callable[[Int], None],
    ) -> None:
        self.fn, self._kernels, self._buffers, self._share, self._leave = buffers.fn, kernels, buffers, share, leave
        common, private = (_Offsets(self.fn, arena, size) for arena in arenas)
        own = memory.at(common.end + share.thread * private.end)
        self._places = {"temporary": (memory, common.starts), "scratch": (own, private.starts)}
        self._lookahead: Lookahead | None = None

    def emit(self, steps: Sequence[Step], size: SizeReader, laps: Mapping[int, int]) -> None:
        self._laps = laps
        if any(map(looks_ahead, walk(steps))):
            self._lookahead = Lookahead(self.fn, steps, size, self._start)
        self._stages(steps, size)
        self._leave(Status.DONE)

    def _stages(self, steps: Sequence[Step], size: SizeReader) -> None:
        """Steps that all threads come to, with barriers between them."""
        thread, threads = self._share.thread, self._share.threads
        stages = itertools.groupby(steps, lambda step: id(step) if step.is_parallel else 0)
        for position, (is_for_all, stage) in enumerate(stages):
            if position:
                self._barrier()
            with self.fn.when(thread.eq(0)) if isinstance(thread, Reg) and not is_for_all else nullcontext():
                for step in stage:
                    if self._laps:
                        with self.fn.when(self.fn.reg(thread).eq(0)):
                            self.fn.call("lap", "void", self.fn.reg(self._laps[id(step)]))
                    if self._lookahead and looks_ahead(step):
                        self._lookahead.prepare(step, self.fn.reg(threads).eq(1))
                    self._step(step, size)

    def _barrier(self) -> None:
        if isinstance(self._share.threads, Reg):
            with self.fn.when(self._share.threads > 1):
                self.fn.call("barrier", "void")

    def _step(self, step: Step, size: SizeReader) -> None:
        if isinstance(step, Check):
            with self.fn.when(~self._holds(step.flag, size)):
                self._leave(Status.CHECK_FAILED)
        elif isinstance(step, If):
            holds = self._holds(step.condition, size)
            for condition, branch in ((holds, step.then), (~holds, step.otherwise)):
                with self.fn.when(condition):
                    self._stages(branch, size)
        elif isinstance(step, Repeat):
            with self.fn.loop(size(step.turns)) as turn:
                self._stages(step.body, size.knowing({step.turn: turn}))
                if any(inner.is_parallel for inner in step.body):
                    self._barrier()
        elif isinstance(step, For):
            self._for(step, size, self._share.of(self.fn, _turns(step, size)) if step.is_parallel else None)
        elif isinstance(step, Loop) and step.is_parallel and not isinstance(step, Product):
            start, stop = self._share.of(self.fn, size(step.shape[0]), granule(step))
            rows = step.map_accesses(lambda access: access.moved(0, _FIRST))
            rows = replace(rows, shape=(_ROWS, *step.shape[1:]), is_parallel=False)
            self._call(rows if rows.reduced else collapsed(rows), size.knowing({_FIRST: start, _ROWS: stop - start}))
        elif isinstance(step, Loop):
            self._call(step, size)

    def _for(self, loop: For, size: SizeReader, turns: tuple[Int, Int] | None) -> None:
        """`turns` is this thread's range, among those of the innermost loop that is divided with this one."""
        fn, count = self.fn, ceil_div(size(loop.extent), loop.step)
        each = _turns(loop.inner, size) if turns and loop.inner else 1
        first, stop = (
            (fn.maximum(turns[0], 0) // each, fn.minimum(ceil_div(turns[1], each), count)) if turns else (0, count)
        )
        with fn.loop(stop, first) as turn:
            size = size.knowing({loop.start: turn * loop.step})
            for step in loop.body:
                if isinstance(step, Let):
                    size = size.knowing({step.name: _SIZE_FUNCTIONS[step.function](fn, *map(size, step.operands))})
                elif turns and isinstance(step, For) and step is loop.inner:
                    self._for(step, size, (turns[0] - turn * each, turns[1] - turn * each))
                else:
                    self._step(step, size)

    def _call(self, loop: Loop, size: SizeReader) -> None:
        def address(place: Access) -> Reg:
            assert place.buffer is not None
            return self._start(place.buffer).at(size(place.offset), IN_MEMORY[place.buffer.dtype])

        call = as_call(loop)
        name = self._kernels.setdefault(call.kernel, f"kernel{len(self._kernels)}")
        cursor = [self._lookahead.cursor] if self._lookahead and looks_ahead(loop) else []
        share = (self._share.thread, self._share.threads) if loop.is_parallel else ()
        self.fn.call(name, "void", *map(address, call.places), *cursor, *map(size, call.sizes), *share)

    def _holds(self, condition: Dim | Buffer, size: SizeReader) -> Reg:
        if isinstance(condition, Buffer):
            return self._start(condition).load("i8").ne(0)
        return self.fn.reg(size(condition)) >= 0

    def _start(self, buffer: Buffer) -> Reg:
        if buffer.role in self._places:
            memory, starts = self._places[buffer.role]
            return memory.at(starts[buffer])
        return self._buffers.at(buffer.position, "ptr").load("ptr")


def _turns(loop: For, size: SizeReader) -> Int:
    return ceil_div(size(loop.extent), loop.step) * (_turns(loop.inner, size) if loop.inner else 1)
