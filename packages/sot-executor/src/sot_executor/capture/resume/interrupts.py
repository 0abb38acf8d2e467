"""Where Ctrl-C, or any other exception from outside, may be raised in frames that the interpreter is not running.

The dispatcher holds interrupts back, so none lands in our own code. One that has arrived is raised in the program's
frames at a *safe point*: a place where the interpreter looks for signals too, and that is not within clean-up. Eager
code is rarely interrupted in its clean-up, but here every interrupt that came during the preceding graph would be.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

from sot_executor.capture.bytecode.frame import Frame, Layout
from sot_executor.capture.bytecode.program import Program
from sot_guards import interrupts

Site: TypeAlias = tuple[tuple[Program, int], ...]  # each visible frame's program and `pc`

_CLEANUP_SECONDS = 2  # clean-up that takes longer may be an endless loop

_this_thread = threading.local()


def site_of(frames: Sequence[Frame[Any]]) -> Site:
    return tuple((frame.program, frame.pc) for frame in frames if not frame.program.hidden)


def is_cleaning_up(frames: Sequence[Frame[Any] | Layout]) -> bool:
    """Whether a frame is in a handler, a `finally` or an `__exit__`, or has begun an `__enter__` of the program's."""
    visible = [frame for frame in frames if not frame.program.hidden]
    return any(frame.pc - 1 in frame.program.try_blocks.cleanup for frame in frames) or any(
        frame.pc - 1 in frame.program.try_blocks.entering for frame in visible[:-1]
    )


def take_due(frames: Sequence[Frame[Any] | Layout]) -> BaseException | None:
    """The interrupt, if any, that the caller must now raise in `frames`."""
    if not interrupts.is_pending():
        return None
    return interrupts.take(_CLEANUP_SECONDS if is_cleaning_up(frames) else 0)


def request_site(site: Site) -> None:
    """Have this thread's next translation raise the pending interrupt on reaching `site`, and no sooner."""
    _this_thread.site = site


def take_requested_site() -> Site | None:
    site: Site | None = vars(_this_thread).pop("site", None)
    return site if interrupts.is_pending() else None
