"""The part of some work that falls to one thread."""

from __future__ import annotations

from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function, Int, Reg


@dataclass(frozen=True)
class Share:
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
