"""Threads of sot's own. They touch none of the program's objects, so a translation need not allow for them."""

from __future__ import annotations

import _thread
import os
import threading
from collections.abc import Callable

_own: set[int] = set()


def start(name: str, function: Callable[[], None]) -> threading.Thread:
    """Raises `RuntimeError` if the process can have no more threads."""
    is_counted = threading.Event()

    def run() -> None:
        _own.add(threading.get_ident())
        is_counted.set()
        try:
            function()
        finally:
            _own.discard(threading.get_ident())

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    is_counted.wait()
    return thread


def program_has_several() -> bool:
    """Whether there is any thread but the main one and ours. One of ours may start or end during the count."""
    before, running, after = len(_own), _thread._count(), len(_own)
    return running > before or running > after


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_own.clear)
