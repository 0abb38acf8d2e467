"""A line on the terminal while compiling takes long."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

QUIET_SECONDS = 2.0
THREAD_NAME = "sot progress"
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def showing(activity: str) -> Iterator[None]:
    stream = sys.stderr
    if not _is_terminal(stream):
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_tick, name=THREAD_NAME, args=(stream, activity, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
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
    for seconds in itertools.count(round(QUIET_SECONDS)):
        stream.write(f"{_CLEAR_LINE}sot: {printable}, {seconds} s")
        stream.flush()
        if done.wait(1):
            break
    stream.write(_CLEAR_LINE)
    stream.flush()
