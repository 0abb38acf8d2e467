"""The variables that Paddle's libraries export."""

from __future__ import annotations

import ctypes
import functools

from paddle.base import libpaddle


@functools.cache
def exported(name: str) -> ctypes.c_void_p | None:
    """The first word of a variable, live; or None if there is no such symbol."""
    try:
        return ctypes.c_void_p.in_dll(ctypes.CDLL(libpaddle.__file__), name)
    except (OSError, ValueError):
        return None
