"""Keeping the garbage collector out of work that makes many objects and frees few."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausers: list[int] = []  # the thread that paused the collector, if one did


@contextmanager
def paused() -> Iterator[None]:
    """Each full collection walks all of Paddle and of the user's libraries. Only the outermost block has an effect."""
    if not gc.isenabled():
        yield
        return
    _pausers[:] = [threading.get_ident()]
    gc.disable()
    try:
        yield
    finally:
        _pausers.clear()
        gc.enable()


def _after_fork() -> None:
    if _pausers and _pausers != [threading.get_ident()]:  # no thread of the child would resume it
        _pausers.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
