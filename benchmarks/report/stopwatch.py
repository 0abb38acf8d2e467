"""Timing for the contenders that cannot take turns in bench.py."""

from __future__ import annotations

import gc
import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from bench import ROUND_SECONDS, ROUNDS, WARM_UP_CYCLES

_SECONDS = 0.5


def milliseconds(step: Callable[..., Any], inputs: Sequence[tuple[Any, ...]]) -> float:
    """One step of the median round, cycling through the inputs."""

    def cycle() -> None:
        for arguments in inputs:
            step(*arguments)

    timer = timeit.Timer(cycle, setup=gc.enable)  # as it is for the others
    cycles = math.ceil(ROUND_SECONDS / min(timer.repeat(WARM_UP_CYCLES, 1)))
    rounds: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < ROUNDS.start or time.perf_counter() < deadline:
        rounds.append(timer.timeit(cycles))
    return 1e3 * statistics.median(rounds) / (cycles * len(inputs))
