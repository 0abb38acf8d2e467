"""Telling whether stored results came from the source that this process runs."""

from __future__ import annotations

import hashlib
import os
import time
from functools import cached_property
from pathlib import Path


class Sources:
    """The Python files of a package, which was imported at `since`, in nanoseconds of `time.time_ns`."""

    def __init__(self, folder: Path, since: int) -> None:
        self._folder, self._since = folder, since

    @cached_property
    def digest(self) -> str:
        """Of their contents. If those may not be what this process runs, it equals no other digest."""
        try:
            contents = list(map(_contents, self._paths))
        except OSError:
            contents = []
        is_known = contents and self.are_unchanged()
        return hashlib.sha256(b"\0".join(contents) if is_known else os.urandom(32)).hexdigest()

    def are_unchanged(self) -> bool:
        """Modules are imported as they are needed, so an edit at any time can reach this process."""
        try:
            times = [os.stat(path).st_ctime_ns for path in self._paths]  # noqa: PTH116
        except OSError:
            return False
        now = time.time_ns()
        return not any(self._since < changed <= now for changed in times)

    @cached_property
    def _paths(self) -> list[str]:
        """Not as `Path`s, which would double the time that a digest takes."""
        found = [(root, name) for root, _, names in os.walk(self._folder) for name in names if name.endswith(".py")]
        return [f"{root}{os.sep}{name}" for root, name in sorted(found)]


def _contents(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read()


COMPILER = Sources(Path(__file__).parents[1], time.time_ns())
