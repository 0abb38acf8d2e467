"""Paddle's own threads, for kernels to run on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from pathlib import Path

import paddle

from sot_kernels.runtime.thread_pool import OwnTeam, Team


@functools.cache
def paddle_team() -> Team | None:
    """As many threads as `OMP_NUM_THREADS` and `core.set_num_threads` give Paddle. A build with MKL lends its own."""
    libraries = Path(paddle.__file__).parent / "libs"
    with contextlib.suppress(OSError, AttributeError):
        return Team(ctypes.CDLL(str(libraries / "libiomp5.so")))
    with contextlib.suppress(OSError, AttributeError):
        return OwnTeam(ctypes.CDLL(str(libraries / "libphi_core.so")).openblas_get_num_threads)
    return None
