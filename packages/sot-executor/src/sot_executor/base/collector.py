"""Keeping the garbage collector out of work that makes many objects and frees few."""

from __future__ import annotations

import gc
import os
import threading

_pausers: list[int] = []  # the thread that paused the collector, if one did


class Pause:
    """Each full collection walks all of Paddle and of the user's libraries. Only the outermost block has an effect.

    It is no generator, since `contextlib` would call a `next` that the program has replaced.
    """

    def __enter__(self) -> None:
        self._is_outermost = gc.isenabled()
        if self._is_outermost:
            _pausers[:] = [threading.get_ident()]
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            _pausers.clear()
            gc.enable()


def _after_fork() -> None:
    if _pausers and _pausers != [threading.get_ident()]:  # no thread of the child would resume it
        _pausers.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
