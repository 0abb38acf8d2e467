"""A line on the terminal while compiling takes long."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from sot_executor.base import threads

QUIET_SECONDS = 2.0
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def showing(activity: str) -> Iterator[None]:
    stream, done, thread = sys.stderr, threading.Event(), None
    if _is_terminal(stream):
        with suppress(RuntimeError):
            thread = threads.start("sot progress", functools.partial(_tick, stream, activity, done))
    try:
        yield
    finally:
        if thread:
            done.set()
            thread.join()


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # it has been replaced, or closed
        return False


def _tick(stream: TextIO, activity: str, done: threading.Event) -> None:
    if done.wait(QUIET_SECONDS):
        return
    printable = "".join(filter(str.isprintable, activity))[:60]
    with suppress(OSError, ValueError):  # the terminal has gone
        for seconds in itertools.count(round(QUIET_SECONDS)):
            print(f"{_CLEAR_LINE}sot: {printable}, {seconds} s", end="", file=stream, flush=True)
            if done.wait(1):
                break
        print(_CLEAR_LINE, end="", file=stream, flush=True)
