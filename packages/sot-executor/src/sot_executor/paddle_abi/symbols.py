"""The variables that Paddle's libraries export."""

from __future__ import annotations

import ctypes
import functools

from paddle.base import libpaddle

LIBRARY = ctypes.CDLL(libpaddle.__file__)


@functools.cache
def exported(name: str) -> ctypes.c_void_p | None:
    """The first word of a variable, live; or None if there is no such symbol."""
    try:
        return ctypes.c_void_p.in_dll(LIBRARY, name)
    except ValueError:
        return None
