"""Writes the page of break reasons: `python -m sot_executor.explanation.reference docs/graph-breaks.md`."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from sot_executor.reasons import REASONS, Reason, Scope

_INTRODUCTION = """\
# Graph breaks

<!-- Generated from sot_executor/reasons.py by `python -m sot_executor.explanation.reference docs/graph-breaks.md`. -->

Where sot cannot model something exactly, it lets the interpreter do it. The result is eager's either way, and only
speed is lost. `sot.explain`, `sot explain script.py` and `SOT_LOG_LEVEL=1` give the line and the id of each such place.
"""
_SECTIONS = {
    Scope.STEP: "The graph ends, one step runs in the interpreter, and a new graph captures what follows, however deep "
    "in calls, loops, `try` or `with` the step was. `fullgraph=True` makes this an error.",
    Scope.FRAME: "The rest of one function runs in the interpreter, and capture goes on in its caller. "
    "`fullgraph=True` and strict mode make this an error.",
    Scope.CALL: "The rest of the call runs in the interpreter, and so do later calls like it. "
    "`fullgraph=True` and strict mode make this an error.",
    Scope.NOTHING: "One graph ends and the next begins, with nothing left to the interpreter. A split is logged, but "
    "it is not counted as a break, and `fullgraph=True` allows it.",
}


def render() -> str:
    parts = [_INTRODUCTION]
    for scope, meaning in _SECTIONS.items():
        rows = [_row(reason) for reason in REASONS.values() if reason.scope is scope]
        parts.append(
            "\n".join(
                [
                    f"## {scope.value.capitalize()}s",
                    "",
                    meaning,
                    "",
                    "| Id | Cause | What to do |",
                    "| --- | --- | --- |",
                    *rows,
                    "",
                ]
            )
        )
    return "\n".join(parts)


def _row(reason: Reason) -> str:
    cause = re.sub(r"\{(\w+)\}", r"*\1*", reason.what)
    return f"| `{reason.id}` | {cause} | {reason.hint} |"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render(), encoding="utf-8")
