"""Threads, borrowed from the host's OpenMP library: a second pool would fight the first for the cores."""

from __future__ import annotations

import ctypes
from functools import cached_property
from typing import Any

from sot_kernels.codegen.emitter import Function
from sot_kernels.runtime.jit import Code, link
from sot_kernels.runtime.own_threads import own_fork_join
from sot_kernels.runtime.sharing import sharing_functions
from sot_kernels.target import Target

_SPIN_MILLISECONDS = 1  # before an idle thread sleeps. The library's own default is 200.
_REQUIRED = ("GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num", "omp_get_num_threads")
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
        """`i32 thread_count()`, `i32 fork_join(task, i64 size, ptr, ptr, ptr)`, and those by which threads share.

        The second calls `i32 task(ptr, ptr, ptr, i64 thread, i64 threads)` on at most `size` threads, and gives what
        the first of them returned.
        """
        worker = link(_emit_worker(), Target.host(), self._imports)
        fork_join = link(_emit_fork_join(), Target.host(), {**self._imports, "worker": worker})
        return {
            "thread_count": self._imports["omp_get_max_threads"],
            "fork_join": fork_join,
            **sharing_functions(),
        }


class OwnTeam(Team):
    """Threads of our own, for a host that has none to lend. `size` is a number, or a C function that gives one."""

    def __init__(self, size: int | Any) -> None:
        self._size = size

    @cached_property
    def functions(self) -> dict[str, Code]:
        if isinstance(self._size, int):
            fn = Function("i32", [])
            fn.ret(self._size)
            count = link(fn, Target.host())
        else:
            count = Code(ctypes.cast(self._size, ctypes.c_void_p).value or 0, (self._size,))
        return {"thread_count": count, "fork_join": own_fork_join(), **sharing_functions()}


def _emit_fork_join() -> Function:
    fn = Function("i32", ["ptr", "i64", "ptr", "ptr", "ptr"])
    task, size, *arguments = fn.parameters
    with fn.when(size.eq(1)):
        fn.ret(fn.call(task, "i32", *arguments, 0, 1))
    words = fn.stack("ptr", 5)  # the status, the task and its arguments
    for position, word in enumerate((task, *arguments), 1):
        words.at(position, "ptr").store(word)
    usual_spin = fn.call("kmp_get_blocktime", "i32")
    fn.call("kmp_set_blocktime", "void", fn.reg(_SPIN_MILLISECONDS, "i32"))
    fn.call("GOMP_parallel", "void", fn.symbol("worker"), words, size.convert("trunc", "i32"), fn.reg(0, "i32"))
    fn.call("kmp_set_blocktime", "void", usual_spin)
    fn.ret(words.load("i32"))
    return fn


def _emit_worker() -> Function:
    fn = Function("void", ["ptr"])
    (words,) = fn.parameters
    task, *arguments = (words.at(position, "ptr").load("ptr") for position in range(1, 5))
    thread, threads = (
        fn.call(f"omp_get_{what}", "i32").convert("zext", "i64") for what in ("thread_num", "num_threads")
    )
    status = fn.call(task, "i32", *arguments, thread, threads)
    with fn.when(thread.eq(0)):
        words.store(status)
    return fn
