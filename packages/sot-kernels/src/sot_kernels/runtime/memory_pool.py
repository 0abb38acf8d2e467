"""A capped pool of memory blocks, for arenas and for outputs.

The C allocator returns large blocks to the system, and faulting their pages in again costs more than most
kernels. The pool takes no lock, so any thread may use it, with or without the GIL, and it survives a fork.

It holds little more than the most that has been in use at once. Within that budget a request gets a block of its own
size class. Beyond it, it gets a larger idle block, or idle blocks are freed to make room.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from sot_kernels.codegen.emitter import Function, Int, Reg, Variable
from sot_kernels.runtime.jit import Code, link
from sot_kernels.target import ALIGNMENT, Target

CAPACITY = 128 << 20  # bytes that may lie idle

_SMALLEST_POOLED = 1 << 15
_SMALLEST_HUGE = 4 << 20  # from here on, huge pages save most faults, and most misses of the TLB
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
_CLASSES = 4 * CAPACITY.bit_length()  # four sizes to each power of two
_SLACK = 16 << 20  # the budget is this, and a quarter, more than the peak
_SLOTS = 64  # idle blocks of each class: a decoder returns two of one size for each layer
# The words just before a block.
_ALLOCATION, _CLASS, _BYTES = -1, -2, -3

_IDLE, _HELD, _PEAK, _FIRST_SLOT = range(4)  # the words of the state: bytes, and then the slots
_state = (ctypes.c_int64 * (_FIRST_SLOT + _CLASSES * _SLOTS))()


def idle_bytes() -> int:
    return int(_state[_IDLE])


@functools.cache
def pool_functions() -> dict[str, Code]:
    """`ptr acquire(i64 bytes)`, which gives null if there is no memory, and `void release(ptr)`."""
    imports = {"state": Code(ctypes.addressof(_state), (_state,))}
    functions = {"acquire": _emit_acquire(), "release": _emit_release()}
    return {name: link(fn, Target.host(), imports).forever() for name, fn in functions.items()}


def _emit_acquire() -> Function:
    fn = Function("ptr", ["i64"])
    (wanted,) = fn.parameters
    with fn.when((wanted < 0) | (wanted > 1 << 56)):
        fn.ret(0)
    is_pooled = (wanted >= _SMALLEST_POOLED) & (wanted <= CAPACITY)
    shift = 61 - fn.call("llvm.ctlz.i64", "i64", (wanted - 1) | 4, fn.reg(0, "i1"))
    leading = (wanted - 1) >> shift  # 4 to 7
    size_class = is_pooled.select(4 * shift + leading - 4, 0)
    size = is_pooled.select((leading + 1) << shift, wanted)

    def reuse(first_class: Int, stop_class: Int) -> None:
        with fn.when(is_pooled), _idle_blocks(fn, first_class, stop_class) as block:
            fn.ret(block)

    with fn.when(wanted >= _SMALLEST_POOLED):
        in_use = _count(fn, _HELD, 0) - _count(fn, _IDLE, 0) + size
        peak = fn.reg(fn.maximum(_count(fn, _PEAK, is_pooled.select(in_use, 0), "max"), in_use))
        reuse(size_class, size_class + 1)
        budget = peak + (peak >> 2) + _SLACK
        with fn.when(_count(fn, _HELD, 0) + size > budget):
            reuse(size_class + 1, size_class + 5)
            with fn.loop(_CLASSES) as rank, fn.when(_count(fn, _HELD, 0) + size > budget):
                _free_idle(fn, _CLASSES - 1 - rank, _CLASSES - rank)
        _count(fn, _HELD, size)
    attempt = Variable(fn.call("malloc", "ptr", size + 2 * ALIGNMENT))
    with fn.when(attempt.get().eq(0)):
        _free_idle(fn, 0, _CLASSES)
        attempt.set(fn.call("malloc", "ptr", size + 2 * ALIGNMENT))
    with fn.when((allocation := attempt.get()).eq(0)):
        _count(fn, _HELD, (size >= _SMALLEST_POOLED).select(-size, 0))
        fn.ret(0)
    if _HUGE_PAGES is not None:
        with fn.when(size >= _SMALLEST_HUGE):
            page = allocation.at(-allocation.convert("ptrtoint", "i64") & mmap.PAGESIZE - 1)
            fn.call("madvise", "i32", page, size - mmap.PAGESIZE, fn.reg(_HUGE_PAGES, "i32"))
    block = allocation.at(-(allocation.convert("ptrtoint", "i64") + 24) & ALIGNMENT - 1).at(24)
    for word, value in ((_ALLOCATION, allocation), (_CLASS, size_class), (_BYTES, size)):
        block.at(word, "i64").store(value)
    fn.ret(block)
    return fn


def _emit_release() -> Function:
    fn = Function("void", ["ptr"])
    (block,) = fn.parameters
    size_class, size = (block.at(word, "i64").load("i64") for word in (_CLASS, _BYTES))
    with fn.when(size_class.ne(0)):
        # Emptying a full pool, rather than refusing, lets new sizes replace those that are no longer asked for.
        with fn.when(_count(fn, _IDLE, size) + size > CAPACITY):
            _free_idle(fn, 0, _CLASSES)
        with fn.loop(_SLOTS) as slot:
            place = _slots(fn).at(size_class * _SLOTS + slot, "ptr")
            with fn.when(_peek(place).eq(0)):
                outcome = fn.op("pair", 1, "cmpxchg ptr {}, ptr null, ptr {} acq_rel monotonic", place, block)
                with fn.when(fn.op("i1", 1, "extractvalue {{ ptr, i1 }} {}, 1", outcome)):
                    fn.ret()
        _count(fn, _IDLE, -size)
    _free(block)
    return fn


def _slots(fn: Function) -> Reg:
    return fn.symbol("state").at(_FIRST_SLOT, "i64")


def _count(fn: Function, word: int, change: Int, how: str = "add") -> Reg:
    """Change a counter, and give its old value."""
    counter = fn.symbol("state").at(word, "i64")
    if isinstance(change, int) and change == 0:
        return fn.op("i64", 1, "load atomic i64, ptr {} monotonic, align 8", counter)
    return fn.op("i64", 1, f"atomicrmw {how} ptr {{}}, i64 {{}} monotonic", counter, fn.reg(change))


def _peek(slot: Reg) -> Reg:
    """Much cheaper than an exchange, and most slots that are tried would refuse one."""
    return slot.fn.op("ptr", 1, "load atomic ptr, ptr {} monotonic, align 8", slot)


@contextmanager
def _idle_blocks(fn: Function, first_class: Int, stop_class: Int) -> Iterator[Reg]:
    """Code that runs for each idle block of some classes, and owns it."""
    with fn.loop(stop_class * _SLOTS, first_class * _SLOTS) as slot:
        place = _slots(fn).at(slot, "ptr")
        with fn.when(_peek(place).ne(0)):
            block = fn.op("ptr", 1, "atomicrmw xchg ptr {}, ptr null acq_rel", place)
            with fn.when(block.ne(0)):
                _count(fn, _IDLE, -block.at(_BYTES, "i64").load("i64"))
                yield block


def _free_idle(fn: Function, first_class: Int, stop_class: Int) -> None:
    with _idle_blocks(fn, first_class, stop_class) as block:
        _free(block)


def _free(block: Reg) -> None:
    fn, size = block.fn, block.at(_BYTES, "i64").load("i64")
    with fn.when(size >= _SMALLEST_POOLED):
        _count(fn, _HELD, -size)
    fn.call("free", "void", block.at(_ALLOCATION, "i64").load("ptr"))
