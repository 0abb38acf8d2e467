"""What a backend tells a profile."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

from sot_executor.base.locations import Location


class Lap(NamedTuple):
    """One run of a kernel, or of a replayed op."""

    ops: tuple[str, ...]  # the costliest first; none for the cost of the timing itself
    location: Location | None  # of that one
    kernel: str
    seconds: float
    flops: int  # in products and convolutions
    nbytes: int


# Code that is compiled while this holds a list adds to it whenever it runs.
laps: ContextVar[list[Lap] | None] = ContextVar("sot_executor.laps", default=None)
