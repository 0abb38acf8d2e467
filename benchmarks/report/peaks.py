"""What one core can do at best."""

from __future__ import annotations

import ctypes
import timeit
from collections.abc import Callable

from report.cases import STREAMED_BYTES

_CHAINS = 12  # independent sums: enough to hide an FMA's latency on two ports, and few enough for 16 registers
_STEPS = 5_000_000


def gigaflops() -> float:
    """Of float32 multiply-adds on the widest vectors, with no memory in the way."""
    from sot_kernels import Target
    from sot_kernels.host import Function, Variable, link

    target = Target.host()
    lanes = target.vector_bytes // 4
    fn = Function("void", ["ptr"])
    rows = [fn.parameters[0].at(row * lanes, "float") for row in range(_CHAINS + 1)]
    factor, *starts = (row.load("float", lanes) for row in rows)
    sums = [Variable(start) for start in starts]
    with fn.loop(_STEPS):
        for total in sums:
            total.set(total.get().intrinsic("fmuladd", factor, factor))
    for row, total in zip(rows[1:], sums):
        row.store(total.get())

    code = link(fn, target)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)
    memory = (ctypes.c_float * (len(rows) * lanes))(*[0.5] * (len(rows) * lanes))
    return 2 * lanes * _CHAINS * _STEPS / _best(lambda: run(memory)) / 1e9


def gigabytes_a_second() -> float:
    """Read plus written, by the C library's copy or by a plain vector loop, whichever is faster."""
    import numpy as np

    source, target = np.ones((2, STREAMED_BYTES // 4), "float32")
    seconds = min(_best(lambda: np.copyto(target, source)), _best(lambda: np.negative(source, out=target)))
    return 2 * STREAMED_BYTES / seconds / 1e9


def _best(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=20))
