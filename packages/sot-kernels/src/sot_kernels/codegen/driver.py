"""The function that runs a whole program: it lays out the arena and calls the kernels in turn."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import replace

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.codegen.kernels import as_call
from sot_kernels.codegen.nest import computed
from sot_kernels.codegen.pool import ALIGNMENT
from sot_kernels.ir.sizes import Dim, Size, dim
from sot_kernels.passes.loops import Access, Band, Buffer, Check, Loop, Step
from sot_kernels.passes.memory import Arena

_LARGEST_STACK_ARENA = 4096
_BAND_ROWS = dim("rows of this band")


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


class Driver:
    """`i32 run(ptr* buffers, i64* sizes)`, in `fn`. It calls the pool's functions, and those named in `kernels`."""

    def __init__(self, steps: Sequence[Step], arena: Arena, names: Sequence[str]) -> None:
        self.fn = fn = Function("i32", ["ptr", "ptr"])
        self.kernels: dict[Loop, str] = {}
        self._size = SizeReader(fn.parameters[1], names)
        self._slots = arena.slots
        self._offsets: dict[int, Int] = {}
        end: Int = 0
        for slot, nbytes in sorted(enumerate(arena.slot_bytes), key=lambda item: isinstance(item[1], Dim)):
            self._offsets[slot] = end
            end += (self._size(nbytes) + (ALIGNMENT - 1)) & -ALIGNMENT
        self._is_pooled = isinstance(end, Reg) or end > _LARGEST_STACK_ARENA
        self._arena = fn.call("acquire", "ptr", end) if self._is_pooled else fn.stack("i8", end)
        if self._is_pooled:
            with fn.when(self._arena.eq(0)):
                fn.ret(Status.OUT_OF_MEMORY)

        for step in steps:
            if isinstance(step, Check):
                with fn.when(self._start(step.flag).load("i8").eq(0)):
                    self._leave(Status.CHECK_FAILED)
            elif isinstance(step, Band):
                self._band(step)
            else:
                self._call(step)
        self._leave(Status.DONE)

    def _leave(self, status: Status) -> None:
        if self._is_pooled:
            self.fn.call("release", "void", self._arena)
        self.fn.ret(status)

    def _band(self, band: Band) -> None:
        length = band.loops[0].shape[0]
        is_even = isinstance(length, int) and length % band.height == 0
        with self.fn.loop(self._size(length), step=band.height) as first:
            rows = self.fn.minimum(self._size(length) - first, band.height)
            for loop in band.loops:
                part = replace(loop, shape=(band.height if is_even else _BAND_ROWS, *loop.shape[1:]))
                self._call(part, first, rows, band.local)

    def _call(self, loop: Loop, first: Int = 0, rows: Int = 0, local: frozenset[Buffer] = frozenset()) -> None:
        def argument(place: Access) -> Int:
            offset = self._size(place.offset)
            if isinstance(first, Reg) and place.buffer not in local:
                offset += first * self._size(place.strides[0])
            return self._start(place.buffer).at(offset, IN_MEMORY[place.buffer.dtype]) if place.buffer else offset

        call = as_call(loop)
        name = self.kernels.setdefault(call.kernel, f"kernel{len(self.kernels)}")
        sizes = [rows if size == _BAND_ROWS else self._size(size) for size in call.sizes]
        self.fn.call(name, "void", *map(argument, call.places), *sizes)

    def _start(self, buffer: Buffer) -> Reg:
        if buffer.role == "temporary":
            return self._arena.at(self._offsets[self._slots[buffer]])
        return self.fn.parameters[0].at(buffer.position, "ptr").load("ptr")
