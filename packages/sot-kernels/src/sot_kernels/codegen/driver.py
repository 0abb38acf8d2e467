"""The function that runs a whole program: it lays out the arena and calls the kernels in turn.

Its steps are the rows of a table, so its code grows with the kinds of step, and not with a model's layers.
"""

from __future__ import annotations

import copy
import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.codegen.kernels import as_call
from sot_kernels.codegen.lookahead import Lookahead
from sot_kernels.codegen.nest import computed
from sot_kernels.codegen.table import TableFunction
from sot_kernels.codegen.threads import Share, ceil_div
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Dim, Size, dim, volume
from sot_kernels.loops.steps import Buffer, Check, Loop, Repeat
from sot_kernels.schedule import costs
from sot_kernels.schedule.arena import Arena, plan_arena
from sot_kernels.schedule.axes import collapsed
from sot_kernels.schedule.lookahead import looks_ahead
from sot_kernels.schedule.parallel import granule
from sot_kernels.schedule.plan import For, If, Let, Product, Step, walk
from sot_kernels.target import ALIGNMENT

_LARGEST_STACK_ARENA = 4096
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
    """Gives sizes to the rows of a table. What depends only on the program's named sizes is computed once a run."""

    def __init__(self, fn: TableFunction, array: Reg, names: Sequence[str]) -> None:
        named = {name: array.at(position, "i64").load("i64") for position, name in enumerate(names)}
        self._fn = fn
        self._local: dict[str, Reg] = {}
        self.outside_rows: Callable[[Size], Int] = functools.cache(lambda size: computed(size, named))

    def __call__(self, size: Size) -> Reg:
        if isinstance(size, int):
            return self._fn.number(size)
        if not any(name in self._local for names, _ in size.terms for name in names):
            return self._fn.computed(size, lambda: self.outside_rows(size))
        terms = (
            functools.reduce(operator.mul, map(self._local.__getitem__, names), self(factor))
            for names, factor in _by_monomial(size, frozenset(self._local))
        )
        return functools.reduce(operator.add, terms)

    def knowing(self, more: Mapping[Dim, Int]) -> SizeReader:
        reader = copy.copy(self)
        reader._local = {**self._local, **{str(name): self._fn.reg(size) for name, size in more.items()}}
        return reader


@functools.lru_cache(1024)
def _by_monomial(size: Dim, local: frozenset[str]) -> list[tuple[tuple[str, ...], Size]]:
    """Each product of the local names, with its factor in the other ones."""
    factors: dict[tuple[str, ...], Size] = {}
    for names, scale in size.terms:
        key = tuple(name for name in names if name in local)
        factors[key] = factors.get(key, 0) + volume([scale, *(dim(name) for name in names if name not in local)])
    return list(factors.items())


def emit_measure(names: Sequence[str], nonnegative: Sequence[Dim], wanted: Sequence[Size]) -> Function:
    """`i32 measure(i64* sizes, i64* results)`: test the conditions on sizes, and compute the wanted ones."""
    fn = TableFunction("i32", ["ptr", "ptr"])
    sizes, results = fn.parameters
    size = SizeReader(fn, sizes, names).outside_rows
    with fn.when(functools.reduce(operator.or_, map(size, nonnegative), fn.reg(0)) < 0):
        fn.ret(Status.CHECK_FAILED)
    fn.copy(results, fn.constants("known", "i64", [x if isinstance(x, int) else 0 for x in wanted]), len(wanted))
    for position, entry in enumerate(wanted):
        if isinstance(entry, Dim):
            results.at(position, "i64").store(size(entry))
    fn.ret(Status.DONE)
    return fn


class _Offsets:
    """Where the slots of an arena start and end, in bytes."""

    def __init__(self, fn: Function, arena: Arena, size: SizeReader) -> None:
        self.arena = arena
        self.end: Int = arena.constant_bytes
        self.slots: dict[Buffer, Int] = {}
        for slot in arena.slots:
            self.slots |= dict.fromkeys(slot, self.end)
            needs = map(size.outside_rows, dict.fromkeys(buffer.nbytes for buffer in slot))
            self.end += (functools.reduce(fn.maximum, needs) + (ALIGNMENT - 1)) & -ALIGNMENT


class Driver:
    """`i32 run(ptr* buffers, i64* sizes)`, in `fn`. It calls the pool's functions, and kernels by their `symbol`.

    If some steps are parallel, it is `task` that calls the kernels, and each thread runs that. If it `is_timed`, it
    calls `lap(i64)` as each outermost step begins, with that step's position in `walk(steps)`, and with -1 at the end.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        program: Program,
        work: Size,
        symbol: Callable[[Loop], str],
        is_timed: bool = False,
    ) -> None:
        names, count = program.size_names, len(program.params) + len(program.outputs)
        self.fn = fn = TableFunction("i32", ["ptr", "ptr"], count)
        self.task: TableFunction | None = None
        size = SizeReader(fn, fn.parameters[1], names)
        arenas = plan_arena(steps, "temporary"), plan_arena(steps, "scratch")
        threads: Int = 1
        if any(isinstance(step, Loop | For) and step.is_parallel for step in walk(steps)):
            self.task = TableFunction("i32", ["ptr", "ptr", "ptr", "i64", "i64"], count)
            is_long = fn.reg(size.outside_rows(work)) > costs.WORK_WORTH_WAKING
            threads = is_long.select(fn.call("thread_count", "i32").convert("zext", "i64"), 1)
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
        if (task := self.task) is None:
            _Calls(fn, symbol, size, arenas, memory, Share(), leave).emit(steps, size, laps)
            return
        leave(fn.call("fork_join", "i32", fn.symbol("task"), threads, *fn.parameters, memory))
        _, sizes, memory, *share = task.parameters
        size = SizeReader(task, sizes, names)
        _Calls(task, symbol, size, arenas, memory, Share(*share), task.ret).emit(steps, size, laps)


class _Calls:
    """What one thread does. The first does the steps that are not parallel, while the others wait."""

    def __init__(
        self,
        fn: TableFunction,
        symbol: Callable[[Loop], str],
        size: SizeReader,
        arenas: Sequence[Arena],
        memory: Reg,
        share: Share,
        leave: Callable[[Int], None],
    ) -> None:
        self.fn, self._symbol, self._share, self._leave = fn, symbol, share, leave
        common, private = (_Offsets(self.fn, arena, size) for arena in arenas)
        own = memory.at(common.end + share.thread * private.end)
        self._places = {"temporary": (memory, common), "scratch": (own, private)}
        self._lookahead: Lookahead | None = None

    def emit(self, steps: Sequence[Step], size: SizeReader, laps: Mapping[int, int]) -> None:
        self._laps = laps
        if any(map(looks_ahead, walk(steps))):
            self._lookahead = Lookahead(self.fn, steps, size, lambda buffer: self._address(buffer, size))
        self._stages(steps, size, self.fn.row)
        self.fn.run_rows(self.fn.parameters[0])
        self._leave(Status.DONE)

    def _stages(
        self, steps: Sequence[Step], size: SizeReader, row: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """Steps that all threads come to, with barriers between them. Each outermost one is a `row` of the table."""
        fn, thread, threads = self.fn, self._share.thread, self._share.threads
        for position, step in enumerate(steps):
            if position and (step.is_parallel or steps[position - 1].is_parallel) and isinstance(threads, Reg):
                with row():
                    self._barrier()
            with row(), fn.when(thread.eq(0)) if isinstance(thread, Reg) and not step.is_parallel else nullcontext():
                if self._laps:
                    with fn.when(fn.reg(thread).eq(0)):
                        fn.call("lap", "void", size(self._laps[id(step)]))
                if self._lookahead and looks_ahead(step):
                    self._lookahead.prepare(step, fn.reg(threads).eq(1))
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
        call = as_call(loop)
        places = [self._address(place.buffer, size, place.offset) for place in call.places if place.buffer]
        cursor = [self._lookahead.cursor] if self._lookahead and looks_ahead(loop) else []
        share = (self._share.thread, self._share.threads) if loop.is_parallel else ()
        kernel = self.fn.function(self._symbol(call.kernel))
        self.fn.call(kernel, "void", *places, *cursor, *map(size, call.sizes), *share)

    def _holds(self, condition: Dim | Buffer, size: SizeReader) -> Reg:
        if isinstance(condition, Buffer):
            return self._address(condition, size).load("i8").ne(0)
        return size(condition) >= 0

    def _address(self, buffer: Buffer, size: SizeReader, element: Size = 0) -> Reg:
        offset = element * DTYPES[buffer.dtype].itemsize
        if buffer.role not in self._places:
            return self.fn.pointer(buffer.position).at(size(offset))
        memory, offsets = self._places[buffer.role]
        slot = offsets.slots.get(buffer, 0)
        start = self.fn.computed((buffer.role, slot), lambda: memory.at(slot), "ptr")
        return start.at(size(offset + offsets.arena.offsets.get(buffer, 0)))


def _turns(loop: For, size: SizeReader) -> Int:
    return ceil_div(size(loop.extent), loop.step) * (_turns(loop.inner, size) if loop.inner else 1)
