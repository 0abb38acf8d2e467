"""What has happened since the last `reset()`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """Graphs, breaks, fallbacks and internal errors are counted as they are translated, not as they are run."""

    translations: int = 0
    graphs: int = 0
    graph_breaks: int = 0
    fallbacks: int = 0
    internal_errors: int = 0
    cache_hits: int = 0
    native_runs: int = 0
    pir_runs: int = 0


counts: Counter[str] = Counter()
