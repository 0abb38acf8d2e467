"""Dropout's masks, drawn from Paddle's own generator by vector code, where Paddle draws a number at a time.

The generator is C++'s `mt19937_64`, so its stream is standard. Where a copy of its state lies is not, so that is
compared with what pickling shows before it is trusted, and a trial mask with one of Paddle's.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_executor.backends.native.caching import disk_cache
from sot_kernels import Target
from sot_kernels.host import Function, Int, Reg, Variable, lane_mask, link

_WORDS, _MIDDLE = 312, 156  # of the state, which ends with the number of them that have been used
_TWIST, _LOW_BITS = 0xB5026F5AA96619E9, 2**31 - 1
_LANES = 8
_ENGINE = 3  # its address is this word of a `GeneratorState`, after the device, the seed and the offset

_CPU = paddle.CPUPlace()


def draw(shape: list[int], threshold: int) -> Any:
    """True where an element is kept. The mask remembers the generator as it was."""
    generator, mask = core.default_cpu_generator(), paddle._C_ops.empty(shape, paddle.bool, _CPU)
    mask.drawn_from, state = generator.get_state(), generator.get_state()
    if count := mask._numel():
        _fill()(_fields(state)[_ENGINE], mask.data_ptr(), count, threshold)
        generator.set_state(state)
    return mask


def paddles_dropout(x: Any, p: float, mode: str) -> Any:
    no_seed: Any = None
    return paddle._C_ops.dropout(x, no_seed, p, False, mode, 0, False)


def threshold_of(p: float) -> int:
    """From where on a word, rounded to a `float32` fraction, is not below `p`."""
    least = np.float32(p)
    return int((float(least) + float(np.nextafter(least, np.float32(0)))) * 2**63)


@functools.cache
def is_available() -> bool:
    if not paddle.version.full_version.startswith("3.3."):
        return False
    generator = core.default_cpu_generator()
    before = generator.get_state()
    try:
        return _is_laid_out_as_expected(before) and _draws_as_paddle(generator, before)
    finally:
        generator.set_state(before)


def _fields(state: Any) -> ctypes.Array[ctypes.c_uint64]:
    """Of the C++ object, whose address pybind11 keeps just after Python's header."""
    address = ctypes.c_uint64.from_address(id(state) + object.__basicsize__).value
    return (ctypes.c_uint64 * (_ENGINE + 1)).from_address(address)


def _is_laid_out_as_expected(state: Any) -> bool:
    *numbers, text = state.__getstate__()
    if _fields(state)[:_ENGINE] != [number % 2**64 for number in numbers]:
        return False
    words = (ctypes.c_uint64 * (_WORDS + 1)).from_address(_fields(state)[_ENGINE])
    return list(words) == [*map(int, bytes(text).split())]


def _draws_as_paddle(generator: Any, before: Any) -> bool:
    shape, p = [2 * _WORDS + 1], 0.3
    ours, after = draw(shape, threshold_of(p)), generator.get_state()
    generator.set_state(before)
    ones = paddle._C_ops.full(shape, 1, paddle.float32, _CPU)
    theirs = paddles_dropout(ones, p, "downgrade_in_infer")
    return np.array_equal(ours.numpy(), theirs.numpy()) and after.__getstate__() == generator.get_state().__getstate__()


@functools.cache
def _fill() -> Callable[[int, int, int, int], None]:
    with disk_cache():
        code = link(_emit_fill(), Target.host()).forever()
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_uint64] * 4)(code.address)  # the GIL keeps other draws out


def _emit_fill() -> Function:
    """`void fill(i64* engine, i8* mask, i64 count, i64 threshold)`."""
    fn = Function("void", ["ptr", "ptr", "i64", "i64"])
    engine, mask, count, threshold = fn.parameters
    used = engine.at(_WORDS, "i64")
    done = Variable(fn.reg(0))
    with fn.loop((used.load("i64") + count + (_WORDS - 1)) // _WORDS):
        with fn.when((used.load("i64") >= _WORDS) & (done.get() < count)):
            _emit_twist(engine)
            used.store(0)
        first = used.load("i64")
        run = fn.reg(fn.minimum(_WORDS - first, count - done.get()))
        with fn.loop(run, step=_LANES) as i:
            inside = lane_mask(fn, _LANES, run - i)
            words = _tempered(engine.at(first + i, "i64").load("i64", _LANES, inside))
            mask.at(done.get() + i).store((~words.within(threshold)).convert("zext", "i8"), inside)
        used.store(first + run)
        done.set(done.get() + run)
    return fn


def _emit_twist(engine: Reg) -> None:
    """The next words are made just after a copy of the old ones, so that no index wraps around."""
    fn, sequence = engine.fn, engine.fn.stack("i64", 2 * _WORDS)

    def at(i: Int) -> Reg:
        return sequence.at(i, "i64").load("i64", _LANES)

    with fn.loop(_WORDS, step=_LANES) as i:
        sequence.at(i, "i64").store(engine.at(i, "i64").load("i64", _LANES))
    with fn.loop(_WORDS, step=_LANES) as i:
        mixed = at(i) & ~_LOW_BITS | at(i + 1) & _LOW_BITS
        words = at(i + _MIDDLE) ^ _down(mixed, 1) ^ -(mixed & 1) & _TWIST
        for place in (sequence.at(i + _WORDS, "i64"), engine.at(i, "i64")):
            place.store(words)


def _tempered(x: Reg) -> Reg:
    x ^= _down(x, 29) & 0x5555555555555555
    x ^= x << 17 & 0x71D67FFFEDA60000
    x ^= x << 37 & 0xFFF7EEE000000000
    return x ^ _down(x, 43)


def _down(x: Reg, bits: int) -> Reg:
    return x >> bits & (1 << 64 - bits) - 1
