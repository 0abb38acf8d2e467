"""Paddle's dense tensors, as guards and machine code see them."""

from __future__ import annotations

import array
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from paddle.base import core
from paddle.profiler import utils as profiler

from sot_executor.paddle_abi import _native
from sot_executor.paddle_abi.symbols import LIBRARY
from sot_executor.paddle_abi.version import PADDLE_3_2

# From the sizes, the floats and the tensors to new tensors. It gives None, having changed nothing, if an argument is
# not what the program expects, one of the program's checks fails, or there is no memory.
Bound: TypeAlias = Callable[..., tuple[Any, ...] | None]

native_runs, reset_native_runs = _native.native_runs, _native.reset_native_runs
_native.watch_profiler(
    vars(profiler), "_is_profiler_used", lambda name: core._RecordEvent(name, core.TracerEventType.Operator)
)


_MOST_AXES = 9  # of any tensor


def _dtype_number(name: str) -> int:
    return int(getattr(core.DataType, name.upper()))


def _load() -> object | None:
    x = core.eager.Tensor(value=np.zeros((2, 3)), place=core.CPUPlace(), name="trial")  # no op: any mode may be on
    return _native.load_tensors(LIBRARY._handle, x, _dtype_number("float64"), x.data_ptr(), not PADDLE_3_2)


EXCHANGE_API = _load() if sys.platform == "linux" else None  # for a `TensorProbe`
IS_AVAILABLE = EXCHANGE_API is not None


class Operand(NamedTuple):
    dtype: str
    rank: int
    is_updated: bool
    # If it need not be dense: its axes, the innermost first, each with whether its stride is free. The program then
    # also takes its memory as a flat parameter, straight after it, and the free strides as its last sizes.
    layout: tuple[tuple[int, bool], ...] = ()


def bind(
    functions: Sequence[int],
    owner: object,
    scalars: tuple[int, int],
    tensors: Sequence[Operand],
    outputs: Sequence[Operand],
    measured: Sequence[object],
    must_run: bool,
    name: str,
) -> Bound:
    """A function for `Program` in region.c. `owner` keeps its `functions`: run, measure, acquire and release.

    Each call is an event of that `name` in `paddle.profiler`.
    """
    words = [*functions, must_run, *scalars, len(tensors), len(outputs), len(measured)]
    words += [sum(is_free for x in tensors for _, is_free in x.layout), sum(bool(x.layout) for x in tensors)]
    words += [word for operand in (*tensors, *outputs) for word in _packed(operand)]
    words += [size if isinstance(size, int) else 0 for size in measured]
    return _native.bind(array.array("q", words).tobytes(), owner, name)


@functools.lru_cache(256)
def _packed(operand: Operand) -> tuple[int, ...]:
    dtype, rank, is_updated, layout = operand
    places = list(enumerate(layout or [(axis, False) for axis in reversed(range(min(rank, _MOST_AXES)))]))
    order, free = sum(axis << 4 * at for at, (axis, _) in places), sum(is_free << at for at, (_, is_free) in places)
    return _dtype_number(dtype), np.dtype(dtype).itemsize, rank, is_updated, bool(layout), order, free


def dense(x: Any) -> Any:
    """`x.contiguous()` works in place, even on a detached tensor, and would part a view from its base."""
    return x if x.is_contiguous() else x.detach().clone()
