"""The reports that `collect_info` asks for. They are written to standard error when the process ends."""

from __future__ import annotations

import atexit
import json
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from sot_env import Settings
from sot_executor.reporting.events import Break, Captured, Event, Started

DETAILS = "details"

# For each report: the event that it counts, and under what heading, without and with the option `details`.
_HEADINGS: dict[str, tuple[type, Callable[[Any], str], Callable[[Any], str]]] = {
    "breakgraph_reason": (
        Break,
        lambda e: f"{e.id}: {e.reason}",
        lambda e: f"{e.filename}:{e.lineno}: {e.id}: {e.reason}",
    ),
    "subgraph_info": (Captured, lambda e: f"{e.graph.name}: {len(e.graph.nodes)} ops", lambda e: str(e.graph)),
    "compile_count": (Started, lambda e: e.function, lambda e: f"{e.function}: {e.failure or 'first call'}"),
}

_reports: dict[str, Counter[str]] = {}


def collect(event: Event, settings: Settings) -> None:
    for name, options in settings.collect_info.items():
        kind, brief, detailed = _HEADINGS[name]
        if isinstance(event, kind):
            _reports.setdefault(name, Counter())[(detailed if DETAILS in options else brief)(event)] += 1
            atexit.unregister(_write)
            atexit.register(_write, settings.serialize_info)


def _write(as_json: bool) -> None:
    lines = [json.dumps(_reports)] if as_json else []
    for name, counts in () if as_json else _reports.items():
        lines += [f"sot {name}:", *(f"{count:6}  {heading}" for heading, count in counts.most_common())]
    sys.stderr.write("\n".join(lines) + "\n")
