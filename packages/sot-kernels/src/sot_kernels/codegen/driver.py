"""The function that runs a whole program: it lays out the arena and calls the kernels in turn.

Its steps are the rows of a table, so its code grows with the kinds of step, and not with a model's layers.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TypeAlias

from sot_kernels.codegen.calls import Call
from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.codegen.lookahead import Lookahead
from sot_kernels.codegen.nest import Callee, computed
from sot_kernels.codegen.sorting import Sorter
from sot_kernels.codegen.status import Status
from sot_kernels.codegen.table import Sum, TableFunction, Word
from sot_kernels.codegen.threads import LINE_WORDS, Member, Share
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
_PART, _EACH, _HOLDS = dim("part of this step"), dim("parts for each thread"), dim("condition of this step")
_ROW = dim("row to sort")
_Range: TypeAlias = tuple[Size, Size]
_Extents: TypeAlias = tuple[tuple[Size, int], ...]  # of nested loops, each with its step
_SIZE_FUNCTIONS: dict[str, Callable[[Function, Int, Int], Int]] = {
    "min": Function.minimum,
    "max": Function.maximum,
    "floordiv": lambda _, a, b: a // b,
}


class SizeReader:
    """Gives sizes to the rows of a table. What depends only on the program's named sizes is computed once a run."""

    def __init__(self, fn: TableFunction, array: Reg, names: Sequence[str], threads: Int = 1) -> None:
        named = {name: array.at(position, "i64").load("i64") for position, name in enumerate(names)}
        named[str(THREADS)] = fn.reg(threads)
        self._fn = fn
        self._local: dict[str, Word] = {}
        self._depth = 0  # the words that hold local sizes
        self._inner: dict[tuple[Dim, ...], SizeReader] = {}  # one for equal steps, so that their rows are recognised
        self.outside_rows: Callable[[Size], Int] = functools.cache(lambda size: computed(size, named))

    def __call__(self, size: Size) -> Reg:
        return self._fn.evaluate(self.terms(size))

    def terms(self, size: Size) -> Sum:
        if isinstance(size, int):
            return [[self._fn.word(size)]]
        return [
            [*map(self._local.__getitem__, names), *[self._word(factor)] * (factor != 1 or not names)]
            for names, factor in _by_monomial(size, frozenset(self._local))
        ]

    def with_locals(self, *names: Dim) -> SizeReader:
        """A reader that has words for these sizes too. They hide any of the same name."""
        if names not in self._inner:
            self._inner[names] = reader = copy.copy(self)
            words = {str(name): self._fn.word(("local", depth)) for depth, name in enumerate(names, self._depth)}
            reader._local, reader._depth, reader._inner = self._local | words, self._depth + len(names), {}
        return self._inner[names]

    def __setitem__(self, name: Dim, value: Int) -> None:
        self._fn.assign(self._local[str(name)], value)

    def _word(self, size: Size) -> Word:
        return self._fn.word(size, None if isinstance(size, int) else lambda: self.outside_rows(size))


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
        as_call: Callable[[Loop], Call],
        symbol: Callable[[Callee], str],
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
            _Calls(fn, as_call, symbol, size, arenas, memory, None, leave).emit(steps, size, laps)
            return
        with fn.loop((threads + 1) * LINE_WORDS) as word:
            memory.at(word, "i64").store(0)
        leave(fn.call("fork_join", "i32", fn.symbol("task"), threads, *fn.parameters, memory))
        _, sizes, board, *place = task.parameters
        member = Member(board, *place)
        size = SizeReader(task, sizes, names, member.threads)
        memory = board.at(_board_bytes(member.threads))
        _Calls(task, as_call, symbol, size, arenas, memory, member, task.ret).emit(steps, size, laps)


def _board_bytes(threads: Int | None) -> Int:
    return 0 if threads is None else (threads + 1) * (8 * LINE_WORDS)


class _Calls:
    """What one thread does. The first does the steps that are not parallel, and all claim parts of the others."""

    def __init__(
        self,
        fn: TableFunction,
        as_call: Callable[[Loop], Call],
        symbol: Callable[[Callee], str],
        size: SizeReader,
        arenas: Sequence[Arena],
        memory: Reg,
        member: Member | None,
        leave: Callable[[Int], None],
    ) -> None:
        self.fn, self._as_call, self._symbol, self._member, self._leave = fn, as_call, symbol, member, leave
        self._thread, self._threads = (member.thread, member.threads) if member else (fn.reg(0), fn.reg(1))
        self._arena = arenas[0]
        common, private = (_Offsets(self.fn, arena, size) for arena in arenas)
        own = memory.at(common.end + self._thread * private.end)
        self._places = {"temporary": (memory, common), "scratch": (own, private)}
        self._lookahead: Lookahead | None = None

    def emit(self, steps: Sequence[Step], size: SizeReader, laps: Mapping[int, int]) -> None:
        self._laps = laps
        if any(map(looks_ahead, walk(steps))):
            self._lookahead = Lookahead(self.fn, steps, size, lambda buffer: self._start(buffer, size))
        self._stages(steps, size)
        self.fn.run_rows(self.fn.parameters[0])
        self._leave(Status.DONE)

    def _stages(self, steps: Sequence[Step], size: SizeReader) -> None:
        """Steps that all threads come to."""
        fn, member, has_serial = self.fn, self._member, False
        barriers = waits(steps, self._arena.overlap) if member else [False] * len(steps)
        for step, must_wait in zip(steps, barriers, strict=True):
            if isinstance(step, Let):
                size = self._knowing(step, size)
                continue
            is_serial = not (step.is_parallel or is_shared(step))
            if member and (must_wait or (has_serial and not is_serial)):
                fn.add_row(_synchronise, member, has_serial, must_wait)
            has_serial = is_serial
            if self._laps:
                with fn.row(), fn.when(self._thread.eq(0)):
                    fn.call("lap", "void", size(self._laps[id(step)]))
            with fn.rows_if(self._thread.eq, 0) if member and is_serial else nullcontext():
                if self._lookahead and looks_ahead(step):
                    with fn.row():
                        self._lookahead.prepare(step, self._threads.eq(1))
                self._stage(step, size)
        if member and has_serial:
            fn.add_row(member.pass_serial_steps)

    def _stage(self, step: Step, size: SizeReader) -> None:
        fn, member = self.fn, self._member
        if isinstance(step, Check):
            with fn.row(), fn.when(~self._holds(step.flag, size)):
                self._leave(Status.CHECK_FAILED)
        elif isinstance(step, If):
            for branch, inner in self._branches(step, size):
                self._stages(branch, inner)
        elif member and step.is_parallel:
            with self._parts(step, size, member) as inner:
                self._step(step, inner, is_part=True)
        elif member and isinstance(step, For) and is_shared(step):
            with self._turns(step, size, None) as (inner, _):
                self._stages(step.body, inner)
                fn.add_row(member.wait)
        else:
            self._step(step, size)

    def _step(self, step: Step, size: SizeReader, is_part: bool = False) -> None:
        """All of a step, or the part that this thread has claimed."""
        if isinstance(step, If):
            for branch, inner in self._branches(step, size):
                for each in branch:
                    self._step(each, inner)
        elif isinstance(step, For):
            size = self._range(size, _nested(step), 1) if is_part else size
            self._for(step, size, (_FIRST, _FIRST + _ROWS) if is_part else None)
        elif isinstance(step, Sort):
            size = self._range(size, ((step.rows, 1),), 1) if is_part else size
            self._sort(step, size, (_FIRST, _FIRST + _ROWS) if is_part else None)
        elif isinstance(step, Loop) and is_part and not isinstance(step, Product):
            size = self._range(size, ((step.shape[0], 1),), granule(step))
            rows = step.map_accesses(lambda access: access.moved(0, _FIRST))
            rows = replace(rows, shape=(_ROWS, *step.shape[1:]), is_parallel=False)
            self._call(rows if rows.reduced else collapsed(rows), size)
        elif isinstance(step, Loop):
            self._call(step, size, *(_PART, _EACH * THREADS) * is_part)

    @contextmanager
    def _parts(self, step: Step, outer: SizeReader, member: Member) -> Iterator[SizeReader]:
        """The rows of the block run for each part that this thread can claim."""
        size = outer.with_locals(_PART, _EACH)
        self.fn.add_row(_choose_parts, member, size, *part_size(step))
        with self.fn.rows_while(_claims_part, member, size):
            yield size

    def _range(self, outer: SizeReader, extents: _Extents, granule: int) -> SizeReader:
        """A reader that knows the `_FIRST` and the `_ROWS` of the part that this thread has claimed."""
        size = outer.with_locals(_FIRST, _ROWS)
        self.fn.add_row(self._locate_part, size, extents, granule)
        return size

    def _locate_part(self, size: SizeReader, extents: _Extents, granule: int) -> None:
        start, stop = Share(size(_PART), size(_EACH) * self._threads).of(self.fn, _all_turns(extents, size), granule)
        size[_FIRST], size[_ROWS] = start, stop - start

    def _branches(self, step: If, outer: SizeReader) -> Iterator[tuple[Sequence[Step], SizeReader]]:
        size = outer.with_locals(_HOLDS)
        with self.fn.row():
            size[_HOLDS] = self._holds(step.condition, size).convert("zext", "i64")
        for holds, branch in ((1, step.then), (0, step.otherwise)):
            with self.fn.rows_if(_took_branch, size, holds):
                yield branch, size

    def _knowing(self, step: Let, outer: SizeReader) -> SizeReader:
        size = outer.with_locals(step.name)
        with self.fn.row():
            size[step.name] = _SIZE_FUNCTIONS[step.function](self.fn, *map(outer, step.operands))
        return size

    def _sort(self, step: Sort, size: SizeReader, part: _Range | None) -> None:
        with self._turns(For(_ROW, step.rows, 1, (step,)), size, part) as (inner, _), self.fn.row():
            starts = (step.keys, _ROW * step.length), (step.positions, _ROW * step.count), (step.scratch, 0)
            places = [self._address(buffer, inner, start) for buffer, start in starts]
            kernel = self._symbol(Sorter(step.keys.dtype, step.method))
            self.fn.invoke(kernel, [*places, *map(inner.terms, (step.length, step.count))])

    def _for(self, loop: For, outer: SizeReader, part: _Range | None) -> None:
        with self._turns(loop, outer, part) as (size, inner_part):
            for step in loop.body:
                if isinstance(step, Let):
                    size = self._knowing(step, size)  # noqa: PLW2901
                elif isinstance(step, For):
                    self._for(step, size, inner_part if step is loop.inner else None)
                else:
                    self._step(step, size)

    @contextmanager
    def _turns(self, loop: For, outer: SizeReader, part: _Range | None) -> Iterator[tuple[SizeReader, _Range | None]]:
        """`part` is a range among the turns of the innermost loop that is divided with this one.

        The rows of the block run for each turn that has some of those, and get the range as counted from that turn.
        """
        turn, stop, each = (dim(f"{word} of {loop.start}") for word in ("turn", "stop", "each"))
        fn, size = self.fn, outer.with_locals(loop.start, turn, stop, each)
        with fn.row():
            first: Int = 0
            count: Int = _count(loop.extent, loop.step, outer)
            if part:
                size[each] = inside = _all_turns(_nested(loop.inner), outer) if loop.inner else fn.reg(1)
                first = fn.maximum(outer(part[0]), 0) // inside
                count = fn.minimum((outer(part[1]) + inside - 1) // inside, count)
            size[turn], size[stop] = first - 1, count
        with fn.rows_while(_advances, size, turn, stop, loop.start, loop.step):
            yield size, part and (part[0] - turn * each, part[1] - turn * each)

    def _call(self, loop: Loop, size: SizeReader, *part: Size) -> None:
        call, cursor = self._as_call(loop), []
        places = [self._address(place.buffer, size, place.offset) for place in call.places if place.buffer]
        if (lookahead := self._lookahead) and looks_ahead(loop):
            cursor = [[[self.fn.word("cursor", lambda: lookahead.cursor)]]]
        with self.fn.row():
            self.fn.invoke(self._symbol(call.kernel), [*places, *cursor, *map(size.terms, (*call.sizes, *part))])

    def _holds(self, condition: Dim | Buffer, size: SizeReader) -> Reg:
        if isinstance(condition, Buffer):
            return self._start(condition, size).load("i8").ne(0)
        return size(condition) >= 0

    def _start(self, buffer: Buffer, size: SizeReader) -> Reg:
        return self.fn.evaluate(self._address(buffer, size)).convert("inttoptr", "ptr")

    def _address(self, buffer: Buffer, size: SizeReader, element: Size = 0) -> Sum:
        start, offset = buffer.position, element * DTYPES[buffer.dtype].itemsize
        if buffer.role in self._places:
            memory, offsets = self._places[buffer.role]
            slot = offsets.slots.get(buffer, 0)
            start = self.fn.word((buffer.role, slot), lambda: memory.at(slot))
            offset += offsets.arena.offsets.get(buffer, 0)
        return [[start], *(size.terms(offset) if offset != 0 else ())]


def _synchronise(member: Member, has_serial: bool, must_wait: bool) -> None:
    if has_serial:
        member.pass_serial_steps()
    if must_wait:
        member.wait()


def _choose_parts(member: Member, size: SizeReader, work: Size, worth: int) -> None:
    each = member.fn.minimum(size(work) // (size(worth) * member.threads), costs.PARTS_EACH)
    size[_EACH] = member.threads.eq(1).select(1, member.fn.maximum(each, 1))


def _claims_part(member: Member, size: SizeReader) -> Reg:
    size[_PART] = part = member.next_part(size(_EACH))
    return part >= 0


def _took_branch(size: SizeReader, holds: int) -> Reg:
    return size(_HOLDS).eq(holds)


def _advances(size: SizeReader, turn: Dim, stop: Dim, start: Dim, step: int) -> Reg:
    size[turn] = number = size(turn) + 1
    size[start] = number * size(step)
    return number < size(stop)


def _nested(loop: For) -> _Extents:
    return (loop.extent, loop.step), *(_nested(loop.inner) if loop.inner else ())


def _all_turns(extents: _Extents, size: SizeReader) -> Reg:
    return functools.reduce(operator.mul, [_count(extent, step, size) for extent, step in extents])


def _count(extent: Size, step: int, size: SizeReader) -> Reg:
    if isinstance(extent, int):
        return size(-(-extent // step))
    return size(extent) if step == 1 else (size(extent) + (step - 1)) // step
