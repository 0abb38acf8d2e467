"""The function that runs a whole program: it lays out the arena and calls the kernels in turn.

Its steps are the rows of a table, so its code grows with the kinds of step, and not with a model's layers.
"""

from __future__ import annotations

import copy
import enum
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.codegen.kernels import as_call
from sot_kernels.codegen.lookahead import Lookahead
from sot_kernels.codegen.nest import computed
from sot_kernels.codegen.sorting import Sorter
from sot_kernels.codegen.table import TableFunction
from sot_kernels.codegen.threads import LINE_WORDS, Member, Share, ceil_div
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Dim, Size, dim, volume
from sot_kernels.loops.steps import Buffer, Check, Loop, Sort
from sot_kernels.schedule import costs
from sot_kernels.schedule.arena import Arena, plan_arena
from sot_kernels.schedule.axes import collapsed
from sot_kernels.schedule.lookahead import looks_ahead
from sot_kernels.schedule.parallel import THREADS, granule, is_shared, part_size, waits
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
        symbol: Callable[[Loop | Sorter], str],
        is_timed: bool = False,
    ) -> None:
        names, count = program.size_names, len(program.params) + len(program.outputs)
        self.fn = fn = TableFunction("i32", ["ptr", "ptr"], count)
        self.task: TableFunction | None = None
        size = SizeReader(fn, fn.parameters[1], names)
        arenas = plan_arena(steps, "temporary"), plan_arena(steps, "scratch")
        threads: Int = 1
        if any(map(is_shared, steps)):
            self.task = TableFunction("i32", ["ptr", "ptr", "ptr", "i64", "i64"], count)
            is_long = fn.reg(size.outside_rows(work)) > costs.WORK_WORTH_WAKING
            threads = is_long.select(fn.call("thread_count", "i32").convert("zext", "i64"), 1)
        common, private = (_Offsets(fn, arena, size).end for arena in arenas)
        nbytes = _board_bytes(threads if self.task else None) + common + threads * private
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
            _Calls(fn, symbol, size, arenas, memory, None, leave).emit(steps, size, laps)
            return
        with fn.loop((threads + 1) * LINE_WORDS) as word:
            memory.at(word, "i64").store(0)
        leave(fn.call("fork_join", "i32", fn.symbol("task"), threads, *fn.parameters, memory))
        _, sizes, board, *place = task.parameters
        size, member = SizeReader(task, sizes, names), Member(board, *place)
        memory = board.at(_board_bytes(member.threads))
        _Calls(task, symbol, size, arenas, memory, member, task.ret).emit(steps, size, laps)


def _board_bytes(threads: Int | None) -> Int:
    return 0 if threads is None else (threads + 1) * (8 * LINE_WORDS)


class _Calls:
    """What one thread does. The first does the steps that are not parallel, and all claim parts of the others."""

    def __init__(
        self,
        fn: TableFunction,
        symbol: Callable[[Loop | Sorter], str],
        size: SizeReader,
        arenas: Sequence[Arena],
        memory: Reg,
        member: Member | None,
        leave: Callable[[Int], None],
    ) -> None:
        self.fn, self._symbol, self._member, self._leave = fn, symbol, member, leave
        self._thread, self._threads = (member.thread, member.threads) if member else (fn.reg(0), fn.reg(1))
        self._arena = arenas[0]
        common, private = (_Offsets(self.fn, arena, size) for arena in arenas)
        own = memory.at(common.end + self._thread * private.end)
        self._places = {"temporary": (memory, common), "scratch": (own, private)}
        self._lookahead: Lookahead | None = None

    def emit(self, steps: Sequence[Step], size: SizeReader, laps: Mapping[int, int]) -> None:
        self._laps = laps
        if any(map(looks_ahead, walk(steps))):
            self._lookahead = Lookahead(self.fn, steps, size, lambda buffer: self._address(buffer, size))
        self._stages(steps, size.knowing({THREADS: self._threads}), self.fn.row)
        self.fn.run_rows(self.fn.parameters[0])
        self._leave(Status.DONE)

    def _stages(
        self, steps: Sequence[Step], size: SizeReader, row: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """Steps that all threads come to. Each outermost one is a `row` of the table."""
        fn, member, has_serial = self.fn, self._member, False
        barriers = waits(steps, self._arena.overlap) if member else [False] * len(steps)
        for step, must_wait in zip(steps, barriers, strict=True):
            if isinstance(step, Let):
                size = self._knowing(step, size)
                continue
            is_serial = not (step.is_parallel or is_shared(step))
            if member and (must_wait or (has_serial and not is_serial)):
                with row():
                    if has_serial:
                        member.pass_serial_steps()
                    if must_wait:
                        member.wait()
            has_serial = is_serial
            with row(), fn.when(member.thread.eq(0)) if member and is_serial else nullcontext():
                if self._laps:
                    with fn.when(self._thread.eq(0)):
                        fn.call("lap", "void", size(self._laps[id(step)]))
                if self._lookahead and looks_ahead(step):
                    self._lookahead.prepare(step, self._threads.eq(1))
                self._stage(step, size)
        if member and has_serial:
            with row():
                member.pass_serial_steps()

    def _stage(self, step: Step, size: SizeReader) -> None:
        fn, member = self.fn, self._member
        if isinstance(step, Check):
            with fn.when(~self._holds(step.flag, size)):
                self._leave(Status.CHECK_FAILED)
        elif isinstance(step, If):
            for branch in self._branches(step, size):
                self._stages(branch, size)
        elif member and step.is_parallel:
            work, worth = map(size, part_size(step))
            each = fn.maximum(fn.minimum(work // (worth * member.threads), costs.PARTS_EACH), 1)
            with member.parts(member.threads.eq(1).select(1, each)) as share:
                self._step(step, size, share)
        elif member and isinstance(step, For) and is_shared(step):
            with fn.loop(ceil_div(size(step.extent), step.step)) as turn:
                self._stages(step.body, size.knowing({step.start: turn * step.step}))
                member.wait()
        else:
            self._step(step, size)

    def _step(self, step: Step, size: SizeReader, share: Share | None = None) -> None:
        """All of a step, or one part, on this thread."""
        if isinstance(step, If):
            for branch in self._branches(step, size):
                for inner in branch:
                    self._step(inner, size)
        elif isinstance(step, For):
            self._for(step, size, share and share.of(self.fn, _turns(step, size)))
        elif isinstance(step, Sort):
            self._sort(step, size, *(share or Share()).of(self.fn, size(step.rows)))
        elif isinstance(step, Loop) and share and not isinstance(step, Product):
            start, stop = share.of(self.fn, size(step.shape[0]), granule(step))
            rows = step.map_accesses(lambda access: access.moved(0, _FIRST))
            rows = replace(rows, shape=(_ROWS, *step.shape[1:]), is_parallel=False)
            self._call(rows if rows.reduced else collapsed(rows), size.knowing({_FIRST: start, _ROWS: stop - start}))
        elif isinstance(step, Loop):
            self._call(step, size, share)

    def _branches(self, step: If, size: SizeReader) -> Iterator[Sequence[Step]]:
        holds = self._holds(step.condition, size)
        for condition, branch in ((holds, step.then), (~holds, step.otherwise)):
            with self.fn.when(condition):
                yield branch

    def _knowing(self, step: Let, size: SizeReader) -> SizeReader:
        return size.knowing({step.name: _SIZE_FUNCTIONS[step.function](self.fn, *map(size, step.operands))})

    def _sort(self, step: Sort, size: SizeReader, first: Int, stop: Int) -> None:
        kernel = self.fn.function(self._symbol(Sorter(step.keys.dtype, step.method)))
        with self.fn.loop(stop, first) as row:
            size = size.knowing({_FIRST: row})
            starts = (step.keys, _FIRST * step.length), (step.positions, _FIRST * step.count), (step.scratch, 0)
            places = [self._address(buffer, size, start) for buffer, start in starts]
            self.fn.call(kernel, "void", *places, size(step.length), size(step.count))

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
                    size = self._knowing(step, size)
                elif turns and isinstance(step, For) and step is loop.inner:
                    self._for(step, size, (turns[0] - turn * each, turns[1] - turn * each))
                else:
                    self._step(step, size)

    def _call(self, loop: Loop, size: SizeReader, share: Share | None = None) -> None:
        call = as_call(loop)
        places = [self._address(place.buffer, size, place.offset) for place in call.places if place.buffer]
        cursor = [self._lookahead.cursor] if self._lookahead and looks_ahead(loop) else []
        part = (share.thread, share.threads) if share else ()
        kernel = self.fn.function(self._symbol(call.kernel))
        self.fn.call(kernel, "void", *places, *cursor, *map(size, call.sizes), *part)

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
