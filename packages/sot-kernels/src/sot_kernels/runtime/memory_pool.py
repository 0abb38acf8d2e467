"""A capped pool of memory blocks, for arenas and for outputs.

The C allocator returns large blocks to the system, and faulting their pages in again costs more than most
kernels. The pool takes no lock, so any thread may use it, with or without the GIL, and it survives a fork.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from sot_kernels.codegen.emitter import Function, Reg
from sot_kernels.runtime.jit import Code, link
from sot_kernels.schedule.arena import ALIGNMENT
from sot_kernels.target import Target

CAPACITY = 128 << 20  # bytes that may lie idle

_SMALLEST_POOLED = 1 << 15
_SMALLEST_HUGE = 4 << 20  # from here on, huge pages save most faults, and most misses of the TLB
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)
_CLASSES = 4 * 64  # four sizes to each power of two
_SMALLEST_FLEXIBLE = 1 << 20  # from here on, a block also serves sizes down to half of its own
_SLOTS = 64  # idle blocks of each class: a decoder returns two of one size for each layer
# The words just before a block.
_ALLOCATION, _CLASS, _BYTES = -1, -2, -3

_state = (ctypes.c_int64 * (1 + _CLASSES * _SLOTS))()  # the idle bytes, then the slots


def idle_bytes() -> int:
    return int(_state[0])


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
    others = (is_pooled & (wanted >= _SMALLEST_FLEXIBLE)).select(4, 0)  # classes
    first, stop = size_class * _SLOTS, is_pooled.select((size_class + others + 1) * _SLOTS, 0)
    with fn.loop(stop, first) as slot, _taken(_slots(fn).at(slot, "ptr")) as block:
        fn.ret(block)
    # The new block can stand in for slightly smaller ones. Otherwise a size that grows would leave one of each behind.
    with fn.loop(first, first - others * _SLOTS, _SLOTS) as slot, _taken(_slots(fn).at(slot, "ptr")) as stale:
        _free(stale)
    allocation = fn.call("malloc", "ptr", size + 2 * ALIGNMENT)
    with fn.when(allocation.eq(0)):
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
        is_full = _count(size) + size > CAPACITY
        with fn.when(is_full), fn.loop(_CLASSES * _SLOTS) as slot, _taken(_slots(fn).at(slot, "ptr")) as stale:
            _free(stale)
        with fn.loop(_SLOTS) as slot:
            place = _slots(fn).at(size_class * _SLOTS + slot, "ptr")
            with fn.when(_peek(place).eq(0)):
                outcome = fn.op("pair", 1, "cmpxchg ptr {}, ptr null, ptr {} acq_rel monotonic", place, block)
                with fn.when(fn.op("i1", 1, "extractvalue {{ ptr, i1 }} {}, 1", outcome)):
                    fn.ret()
        _count(-size)
    _free(block)
    return fn


def _slots(fn: Function) -> Reg:
    return fn.symbol("state").at(1, "i64")


def _count(change: Reg) -> Reg:
    return change.fn.op("i64", 1, "atomicrmw add ptr {}, i64 {} monotonic", change.fn.symbol("state"), change)


def _peek(slot: Reg) -> Reg:
    """Much cheaper than an exchange, and most slots that are tried would refuse one."""
    return slot.fn.op("ptr", 1, "load atomic ptr, ptr {} monotonic, align 8", slot)


@contextmanager
def _taken(slot: Reg) -> Iterator[Reg]:
    """Code that runs if the slot held a block, which it now owns."""
    fn = slot.fn
    with fn.when(_peek(slot).ne(0)):
        block = fn.op("ptr", 1, "atomicrmw xchg ptr {}, ptr null acq_rel", slot)
        with fn.when(block.ne(0)):
            _count(-block.at(_BYTES, "i64").load("i64"))
            yield block


def _free(block: Reg) -> None:
    block.fn.call("free", "void", block.at(_ALLOCATION, "i64").load("ptr"))
