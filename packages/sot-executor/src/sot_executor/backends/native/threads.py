"""Paddle's own threads, for kernels to run on."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

import paddle

from sot_kernels.runtime.thread_pool import Team


@functools.cache
def paddle_team() -> Team | None:
    """The pool that `OMP_NUM_THREADS` and `core.set_num_threads` govern. Only builds with MKL have it."""
    try:
        return Team(ctypes.CDLL(str(Path(paddle.__file__).parent / "libs" / "libiomp5.so")))
    except (OSError, AttributeError):
        return None
