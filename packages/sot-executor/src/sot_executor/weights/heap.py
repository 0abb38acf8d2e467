"""Giving memory back to the system, which glibc does not do while anything above it on the heap is in use."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterable


def trim_heap() -> None:
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def trim_heap_after(tensors: Iterable[object]) -> None:
    """Once they have all been dropped."""
    token: set[None] = set()
    weakref.finalize(token, trim_heap).atexit = False
    for tensor in tensors:
        weakref.finalize(tensor, id, token).atexit = False
