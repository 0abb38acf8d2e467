"""A line of the user's source."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import paddle

PADDLE_FOLDER = f"{Path(paddle.__file__).parent}{os.sep}"


@dataclass(frozen=True, slots=True)
class Location:
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"
