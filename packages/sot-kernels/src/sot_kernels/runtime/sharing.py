"""How threads share the steps of one run: each step is cut into parts, which any thread may claim.

Threads wait for parts to be done, and never for each other. So one that the system has not scheduled holds up nobody,
unless it was stopped within a part. Each tries its own parts first, since its cache holds those from the last step.

The *board* is zeroed memory that all share: a line that counts the parts that are done, and a line for each thread,
with a stamp for each of its parts. Each thread has a *seat* of its own.
"""

from __future__ import annotations

import functools

from sot_kernels.codegen.emitter import Function, Int, Reg, Variable
from sot_kernels.codegen.threads import LINE_WORDS, Seat
from sot_kernels.runtime.jit import Code, link
from sot_kernels.target import Target

_SPINS, _YIELDS = 256, 4096  # of a waiting thread, before it starts to sleep
_NAP_MICROSECONDS = 50


@functools.cache
def sharing_functions() -> dict[str, Code]:
    emitters = _emit_next_part, _emit_pass_serial_steps, _emit_wait_for_parts
    return {emit.__name__.removeprefix("_emit_"): link(emit(), Target.host()) for emit in emitters}


def _emit_next_part() -> Function:
    """`i64 next_part(ptr seat, i64 each)`: report the last part as done, and claim another. -1 ends the step."""
    fn = Function("i64", ["ptr", "i64"])
    seat, each = fn.parameters
    board, (thread, threads, issued, tried) = seat.load("ptr"), _words(seat)
    parts = threads * each

    def give(part: Int, tried: Int) -> None:
        seat.at(Seat.TRIED, "i64").store(tried)
        fn.ret(part)

    with fn.when(threads.eq(1)):
        give((tried < parts).select(tried, -1), (tried < parts).select(tried + 1, 0))
    with fn.when(tried.ne(0)):
        atomic("add", board, 1)
    with fn.loop(parts, tried) as attempt:
        own = thread * each  # it takes the others' parts from the end
        part = (fn.reg(attempt) < each).select(own + attempt, (own + each - 1 - attempt + parts) % parts)
        stamp = board.at((part // each + 1) * LINE_WORDS + part % each, "i64")
        with fn.when(peek(stamp) <= issued), fn.when(atomic("max", stamp, issued + 1) <= issued):
            give(part, attempt + 1)
    seat.at(Seat.ISSUED, "i64").store(issued + parts)
    give(-1, 0)
    return fn


def _emit_pass_serial_steps() -> Function:
    """`void pass_serial_steps(ptr seat)`: what the first thread has just done alone counts as one part."""
    fn = Function("void", ["ptr"])
    (seat,) = fn.parameters
    thread, threads, issued, _ = _words(seat)
    with fn.when(threads > 1):
        seat.at(Seat.ISSUED, "i64").store(issued + 1)
        with fn.when(thread.eq(0)):
            atomic("add", seat.load("ptr"), 1)
    return fn


def _emit_wait_for_parts() -> Function:
    """`void wait_for_parts(ptr seat)`: until every part of the steps so far is done."""
    fn = Function("void", ["ptr"])
    (seat,) = fn.parameters
    wait_until(seat.load("ptr"), seat.at(Seat.ISSUED, "i64").load("i64"))
    return fn


def wait_until(counter: Reg, count: Reg) -> None:
    """It gives way to other threads, since the one that it waits for may need this core."""
    fn, waited = counter.fn, Variable(counter.fn.reg(0))
    with fn.repeat() as until:
        until(peek(counter) >= count)
        waited.set(turns := waited.get() + 1)
        if Target.host().is_x86:
            fn.call("llvm.x86.sse2.pause", "void")
        with fn.when((turns > _SPINS) & (turns <= _YIELDS)):
            fn.call("sched_yield", "i32")
        with fn.when(turns > _YIELDS):
            fn.call("usleep", "i32", fn.reg(_NAP_MICROSECONDS, "i32"))


def peek(word: Reg) -> Reg:
    return word.fn.op("i64", 1, "load atomic i64, ptr {} acquire, align 8", word)


def atomic(how: str, word: Reg, operand: Int) -> Reg:
    """Change a word, and give its old value."""
    return word.fn.op("i64", 1, f"atomicrmw {how} ptr {{}}, i64 {{}} acq_rel", word, word.fn.reg(operand))


def _words(seat: Reg) -> list[Reg]:
    return [seat.at(word, "i64").load("i64") for word in (Seat.THREAD, Seat.THREADS, Seat.ISSUED, Seat.TRIED)]
