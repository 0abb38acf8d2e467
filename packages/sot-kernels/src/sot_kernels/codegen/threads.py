"""The part of a step that a thread has claimed, and the calls by which it does so: see `runtime/sharing.py`."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function, Int, Reg

LINE_WORDS = 8


class Seat(enum.IntEnum):
    """The words of a thread's own state."""

    BOARD = 0
    THREAD = 1
    THREADS = 2
    ISSUED = 3  # the parts of all the steps that it has passed
    TRIED = 4  # of the present step's


class Member:
    """One of the threads of a run."""

    def __init__(self, board: Reg, thread: Reg, threads: Reg) -> None:
        self.fn, self.thread, self.threads = board.fn, thread, threads
        self._seat = self.fn.stack("i64", len(Seat))
        words: tuple[Int, ...] = board, thread, threads, 0, 0
        for word, value in zip(Seat, words, strict=True):
            self._seat.at(word, "i64").store(value)

    def next_part(self, each: Reg) -> Reg:
        """Claim a part of a step that has `each` for each thread. It is negative if none is left."""
        return self.fn.call("next_part", "i64", self._seat, each)

    def pass_serial_steps(self) -> None:
        self.fn.call("pass_serial_steps", "void", self._seat)

    def wait(self) -> None:
        self.fn.call("wait_for_parts", "void", self._seat)


@dataclass(frozen=True)
class Share:
    """Part number `thread` of `threads` equal ones."""

    thread: Int = 0
    threads: Int = 1

    def of(self, fn: Function, length: Int, granule: int = 1) -> tuple[Int, Int]:
        """The start and stop of its range."""
        if isinstance(self.threads, int):
            return 0, length
        count = ceil_div(length, granule)
        start, stop = (count * thread // self.threads * granule for thread in (self.thread, self.thread + 1))
        return start, fn.minimum(stop, length)

    def of_batch(self, fn: Function, number: Int, batches: Int, length: Int, granule: int) -> tuple[Int, Int]:
        """Its range in one of many equal batches, which are divided as if they lay end to end. It may be empty."""
        if isinstance(self.threads, int):
            return 0, length
        padded = ceil_div(length, granule) * granule
        start, stop = (end - number * padded for end in self.of(fn, batches * padded, granule))
        return fn.maximum(start, 0), fn.minimum(stop, length)

    def only_if(self, condition: Reg) -> Share:
        """Otherwise, all of the work."""
        return Share(condition.select(self.thread, 0), condition.select(self.threads, 1))


def ceil_div(length: Int, step: Int) -> Int:
    return (length + (step - 1)) // step
