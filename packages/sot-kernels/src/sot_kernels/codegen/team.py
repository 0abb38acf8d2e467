"""Threads, borrowed from the host's OpenMP library: a second pool would fight the first for the cores."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.codegen.jit import Code, link
from sot_kernels.target import Target

_SPIN_MILLISECONDS = 1  # before an idle thread sleeps. The library's own default is 200.
_REQUIRED = ("GOMP_parallel", "GOMP_barrier", "omp_get_max_threads", "omp_get_thread_num", "omp_get_num_threads")
_SPIN_CONTROL = ("kmp_get_blocktime", "kmp_set_blocktime")


class Team:
    """The threads of Intel's or LLVM's OpenMP library. Each run takes as many as `omp_get_max_threads` allows.

    GNU's library is refused, with an AttributeError: it hangs in a child that was forked after it had run.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        addresses = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in (*_REQUIRED, *_SPIN_CONTROL)}
        self._imports = {name: Code(address or 0, (library,)) for name, address in addresses.items()}

    @cached_property
    def functions(self) -> dict[str, Code]:
        """`i32 team_size()`, `void barrier()`, and `i32 together(task, i64 size, ptr, ptr, ptr)`.

        The last calls `i32 task(ptr, ptr, ptr, i64 member, i64 members)` on at most `size` threads, and gives what
        the first of them returned.
        """
        member = link(_emit_member(), Target.host(), self._imports)
        together = link(_emit_together(), Target.host(), {**self._imports, "member": member})
        return {
            "team_size": self._imports["omp_get_max_threads"],
            "barrier": self._imports["GOMP_barrier"],
            "together": together,
        }


@dataclass(frozen=True)
class Share:
    """The part of some work that falls to one thread."""

    member: Int = 0
    members: Int = 1

    def of(self, fn: Function, length: Int, granule: int = 1) -> tuple[Int, Int]:
        """The start and stop of its range."""
        if isinstance(self.members, int):
            return 0, length
        count = (length + (granule - 1)) // granule
        start, stop = (count * member // self.members * granule for member in (self.member, self.member + 1))
        return start, fn.minimum(stop, length)

    def only_if(self, condition: Reg) -> Share:
        """Otherwise, all of the work."""
        return Share(condition.select(self.member, 0), condition.select(self.members, 1))

    @contextmanager
    def claim(self, fn: Function, job: Int, jobs: Int) -> Iterator[None]:
        """Code that runs if this job, of so many, is in its range."""
        if isinstance(self.members, int):
            yield
            return
        start, stop = self.of(fn, jobs)
        with fn.when(fn.reg(job - start).within(stop - start)):
            yield


def _emit_together() -> Function:
    fn = Function("i32", ["ptr", "i64", "ptr", "ptr", "ptr"])
    task, size, *arguments = fn.parameters
    with fn.when(size.eq(1)):
        fn.ret(fn.call(task, "i32", *arguments, 0, 1))
    words = fn.stack("ptr", 5)  # the status, the task and its arguments
    for position, word in enumerate((task, *arguments), 1):
        words.at(position, "ptr").store(word)
    usual_spin = fn.call("kmp_get_blocktime", "i32")
    fn.call("kmp_set_blocktime", "void", fn.reg(_SPIN_MILLISECONDS, "i32"))
    fn.call("GOMP_parallel", "void", fn.symbol("member"), words, size.convert("trunc", "i32"), fn.reg(0, "i32"))
    fn.call("kmp_set_blocktime", "void", usual_spin)
    fn.ret(words.load("i32"))
    return fn


def _emit_member() -> Function:
    fn = Function("void", ["ptr"])
    (words,) = fn.parameters
    task, *arguments = (words.at(position, "ptr").load("ptr") for position in range(1, 5))
    member, members = (
        fn.call(f"omp_get_{what}", "i32").convert("zext", "i64") for what in ("thread_num", "num_threads")
    )
    status = fn.call(task, "i32", *arguments, member, members)
    with fn.when(member.eq(0)):
        words.store(status)
    return fn
