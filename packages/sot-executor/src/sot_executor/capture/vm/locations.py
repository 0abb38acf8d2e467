"""Whose code a frame runs."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from sot_executor.base.locations import PADDLE_FOLDER, Location
from sot_executor.capture.bytecode.frame import Frame

_PACKAGES = (PADDLE_FOLDER, f"{Path(__file__).parents[2]}{os.sep}")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_users(code: CodeType) -> bool:
    """Whether it is neither Paddle's, nor Python's, nor ours."""
    return _is_users_file(code.co_filename)


@functools.lru_cache(maxsize=1024)
def _is_users_file(filename: str) -> bool:
    in_standard_library = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not (in_standard_library or filename.startswith((*_PACKAGES, "<frozen ", "<sot ")))


def user_location(frames: Sequence[Frame[Any]]) -> Location | None:
    """The innermost line of the user's; failing that, the outermost `forward`, or line that is not ours."""
    frame = next((frame for frame in reversed(frames) if is_users(frame.program.code)), None)
    frame = frame or next((frame for frame in frames if frame.program.code.co_name == "forward"), None)
    frame = frame or next((frame for frame in frames if not frame.program.hidden), None)
    if frame is None:
        return None
    code = frame.program.code
    return Location(code.co_filename, frame.current.position.lineno or code.co_firstlineno)
