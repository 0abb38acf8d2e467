"""A pool of POSIX threads, for a host that has none to lend.

A run offers seats, and withdraws those that no thread has taken when it ends. So it never waits for one to wake.
"""

from __future__ import annotations

import ctypes
import functools
import os

from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.runtime.jit import Code, link
from sot_kernels.runtime.sharing import atomic, peek, wait_until
from sot_kernels.target import Target

_YIELDS = 2048  # of an idle thread, before it sleeps
# The words of the state. The job is the task, its three arguments and the number of threads.
_IS_TAKEN, _STARTED, _SEATS, _FINISHED, _SLEEPERS, _JOB, _SEMAPHORE, _WORDS = 0, 1, 2, 3, 4, 5, 10, 18
_state = (ctypes.c_int64 * _WORDS)()


@functools.cache
def own_fork_join() -> Code:
    _reset()
    os.register_at_fork(after_in_child=_reset)  # a child has none of the threads
    imports = {"state": Code(ctypes.addressof(_state), (_state,))}
    worker = link(_emit_worker(), Target.host(), imports)
    return link(_emit_fork_join(), Target.host(), {**imports, "worker": worker}).forever()


def _reset() -> None:
    _state[:] = [0] * _WORDS
    ctypes.CDLL(None).sem_init(ctypes.byref(_state, 8 * _SEMAPHORE), 0, 0)


def _word(fn: Function, position: Int) -> Reg:
    return fn.symbol("state").at(position, "i64")


def _emit_fork_join() -> Function:
    fn = Function("i32", ["ptr", "i64", "ptr", "ptr", "ptr"])
    task, size, *arguments = fn.parameters
    with fn.when(size.eq(1)):
        fn.ret(fn.call(task, "i32", *arguments, 0, 1))
    with fn.when(atomic("xchg", _word(fn, _IS_TAKEN), 1).ne(0)):  # by another caller, who keeps the cores busy
        fn.ret(fn.call(task, "i32", *arguments, 0, 1))
    with fn.loop(size - 1, peek(_word(fn, _STARTED))):
        null = fn.reg(0, "ptr")
        failed = fn.call("pthread_create", "i32", fn.stack("i64"), null, fn.symbol("worker"), null).ne(0)
        atomic("add", _word(fn, _STARTED), (~failed).convert("zext", "i64"))
    for position, word in enumerate((task, *arguments, size), _JOB):
        _word(fn, position).store(word)
    atomic("xchg", _word(fn, _FINISHED), 0)
    atomic("xchg", _word(fn, _SEATS), size - 1)
    with fn.loop(atomic("xchg", _word(fn, _SLEEPERS), 0)):
        fn.call("sem_post", "i32", _word(fn, _SEMAPHORE))
    status = fn.call(task, "i32", *arguments, 0, size)
    wait_until(_word(fn, _FINISHED), size - 1 - fn.maximum(atomic("xchg", _word(fn, _SEATS), 0), 0))
    atomic("xchg", _word(fn, _IS_TAKEN), 0)
    fn.ret(status)
    return fn


def _emit_worker() -> Function:
    fn = Function("ptr", ["ptr"])
    with fn.repeat():
        with fn.repeat() as until:
            idle = fn.stack("i64")
            idle.store(0)
            with fn.repeat() as until_called:
                until_called((peek(_word(fn, _SEATS)) > 0) | (idle.load("i64") > _YIELDS))
                idle.store(idle.load("i64") + 1)
                fn.call("sched_yield", "i32")
            until((seat := atomic("sub", _word(fn, _SEATS), 1)) <= 0)
            task, *arguments = (_word(fn, position).load("ptr") for position in range(_JOB, _JOB + 4))
            fn.call(task, "i32", *arguments, seat, _word(fn, _JOB + 4).load("i64"))
            atomic("add", _word(fn, _FINISHED), 1)
        with fn.when(idle.load("i64") > _YIELDS):
            atomic("add", _word(fn, _SLEEPERS), 1)
            fn.call("sem_wait", "i32", _word(fn, _SEMAPHORE))
    return fn
