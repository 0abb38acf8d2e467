"""Memory for arrays that last as long as a model."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_CACHE_LINE = 64
_MAPPED_FROM = 1 << 16  # bytes


def lasting(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that begin at a cache line. Large ones lie outside the heap, where they would keep it from shrinking."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size >= _MAPPED_FROM:
        return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    block = np.zeros(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _CACHE_LINE)


def lasting_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = lasting(array.shape, array.dtype)
    copy[...] = array
    return copy
