"""Writes the pages that follow from our tables: `python -m sot_executor.tools.explain.reference docs`."""

from __future__ import annotations

import re
import sys
import textwrap
from pathlib import Path

from sot_executor.backends.native.rules import RULES as NATIVE_RULES
from sot_executor.base.reasons import REASONS, Reason, Scope
from sot_executor.ops import OPS

_INTRODUCTION = """\
# Graph breaks

<!-- Generated from sot_executor/base/reasons.py by `python -m sot_executor.tools.explain.reference docs`. -->

Where sot cannot model something exactly, it lets the interpreter do it. The result is eager's either way, and only
speed is lost. `sot.explain`, `sot explain script.py` and `SOT_LOG_LEVEL=1` give the line and the id of each such place.
"""
_OPS_INTRODUCTION = """\
# Ops

<!-- Generated from the tables of ops by `python -m sot_executor.tools.explain.reference docs`. -->

A graph holds calls into Paddle's C core: the functions of `paddle._C_ops`, and some methods of `Tensor`. A public
function is captured as the ops that it calls, which `sot.explain` shows. An in-place op, such as `add_`, is listed only
where it fares differently from its plain form.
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


def breaks_page() -> str:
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


def ops_page() -> str:
    captured = {name for name, op in OPS.items() if op.shape or not isinstance(op.data_dependent_axis, int)}
    groups = {
        "Compiled": (
            "These have a rule in [the native backend](internals/kernels.md). Calls beyond a rule are replayed.",
            captured & NATIVE_RULES.keys(),
        ),
        "Replayed": ("These are part of the graph, and run on Paddle's own kernels.", captured - NATIVE_RULES.keys()),
        "Graph breaks": (
            "The shapes of their results depend on data. An op that is on none of these lists breaks the graph too.",
            OPS.keys() - captured,
        ),
    }
    parts = [_OPS_INTRODUCTION]
    for title, (meaning, ops) in groups.items():
        names = ", ".join(f"`{op}`" for op in sorted(ops) if not (op.endswith("_") and op[:-1] in ops))
        parts.append(f"## {title}\n\n{textwrap.fill(meaning, 120)}\n\n{textwrap.fill(names, 120)}\n")
    return "\n".join(parts)


PAGES = {"graph-breaks.md": breaks_page, "ops.md": ops_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(sys.argv[1], name).write_text(page(), encoding="utf-8")
