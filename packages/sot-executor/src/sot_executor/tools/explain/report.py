"""The report, and `explain`, which makes one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from sot_executor.api import untranslated
from sot_executor.base.options import Backend, Options
from sot_executor.reporting import events
from sot_executor.tools.explain import page, text
from sot_executor.tools.explain.findings import Findings, Placement
from sot_executor.tools.explain.times import Row
from sot_executor.tools.explain.weights import held_by
from sot_executor.translation.translator import cache, code_of


class Report(Findings):
    """`str()` is for a terminal. A notebook shows the page that `html()` gives."""

    result: Any = None  # of the last call, for `explain`

    def as_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        return {
            "format": 1,
            "graphs": list(map(_graph_as_dict, self.placements)),
            "breaks": [{**asdict(each), "source": each.source} for each in self.breaks],
            "retranslations": list(map(asdict, self.retranslations)),
            "guards": self.guards,
            "times": list(map(_row_as_dict, self.times)),
            "weights": [{**asdict(row), "shape": list(row.shape)} for row in self.weights],
        }

    def html(self) -> str:
        """One self-contained page."""
        return page.document(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __repr__(self) -> str:
        return text.render(self)


def _graph_as_dict(placement: Placement) -> dict[str, Any]:
    graph, backend = placement.captured.graph, placement.captured.backend
    ops = [
        {
            "op": node.op,
            "filename": node.location and node.location.filename,
            "lineno": node.location and node.location.lineno,
            "runs_on": "replay" if node in placement.replayed else backend,
            "why": placement.replayed.get(node),
        }
        for node in placement.ops
    ]
    return {"name": graph.name, "backend": backend, "ops": ops, "text": str(graph)}


def _row_as_dict(row: Row) -> dict[str, Any]:
    names = ("filename", "lineno", "kernel", "runs", "milliseconds", "gflops", "gigabytes_per_second")
    return {"ops": list(row.ops), **{name: getattr(row, name) for name in names}}


def explain(
    target: Callable[..., Any], *, backend: str | Backend | None = None, dynamic: bool | None = None
) -> Callable[..., Report]:
    """Return a callable that runs `target`, translated afresh, and returns a report in place of the result.

    The report grows with each call, so a second call shows why it needs a second translation, if it does.
    """
    if not callable(target):
        raise TypeError(f"explain needs a function, a Layer or another callable, not {type(target).__name__}")
    inner = getattr(getattr(target, "_sot_dispatcher", target), "options", None)
    if isinstance(inner, Options):
        backend, dynamic = backend or inner.backend, inner.dynamic if dynamic is None else dynamic
    target = untranslated(target)
    code = code_of(target)
    table = cache.new_table(code.co_qualname if code else type(target).__qualname__)
    dispatcher, report = cache.dispatcher(target, table, Options.of(False, backend, dynamic)), Report()
    report.frozen += held_by(target)

    def run(*args: Any, **kwargs: Any) -> Report:
        with events.listening(report.record):
            report.result = dispatcher(*args, **kwargs)
        return report

    return run
