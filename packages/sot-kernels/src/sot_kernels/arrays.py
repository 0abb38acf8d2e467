"""Memory for arrays that last as long as a model."""

from __future__ import annotations

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sot_kernels.target import ALIGNMENT

_MAPPED_FROM = 1 << 15  # bytes
_CHUNK = 1 << 26  # of addresses: only the pages that are written take memory


class _Chunk(threading.local):
    mapping: mmap.mmap
    free = 0  # bytes at its end


_chunk = _Chunk()


def lasting(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that begin at a cache line.

    Large arrays lie end to end on huge pages, since a call reads them all in turn, and would otherwise miss the TLB
    at every page. Each gives its memory back to the system when it is dropped.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MAPPED_FROM:
        block = np.zeros(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)
    size += -size % mmap.PAGESIZE
    if _chunk.free < size:
        _chunk.mapping = mmap.mmap(-1, max(size, _CHUNK), access=mmap.ACCESS_COPY)
        _chunk.free = len(_chunk.mapping)
        _advise(_chunk.mapping, "MADV_HUGEPAGE")
    start = len(_chunk.mapping) - _chunk.free
    _chunk.free -= size
    array: NDArray[Any] = np.ndarray(shape, dtype, _chunk.mapping, start)
    weakref.finalize(array, _advise, _chunk.mapping, "MADV_DONTNEED", start, size).atexit = False
    return array


def lasting_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = lasting(array.shape, array.dtype)
    copy[...] = array
    return copy


def _advise(mapping: mmap.mmap, advice: str, *span: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system takes it
        mapping.madvise(getattr(mmap, advice), *span)
