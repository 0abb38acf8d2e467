"""The report, and `explain`, which makes one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import paddle

from sot_executor.api import untranslated
from sot_executor.backends.choices import BUILT_IN
from sot_executor.base.options import Backend, Options
from sot_executor.graph import FunctionGraph, Node
from sot_executor.reporting import events
from sot_executor.tools.explain import page, text
from sot_executor.translation.translator import cache, code_of


@dataclass(frozen=True, slots=True)
class Retranslation:
    function: str
    guard: str
    old: str
    new: str


@dataclass(frozen=True)
class Placement:
    """Where the ops of one graph run."""

    captured: events.Captured

    @property
    def ops(self) -> list[Node]:
        return [node for node in self.captured.graph.nodes if not node.stateful]

    @cached_property
    def replayed(self) -> dict[Node, str]:
        """The ops that Paddle runs one by one, each with the reason. The backend has the rest."""
        backend = BUILT_IN.get(self.captured.backend)
        with paddle.set_grad_enabled(self.captured.records_gradients):
            reasons = backend.replayed(self.captured.graph) if backend else {}
        return {node: reasons[node] for node in self.ops if node in reasons}


@dataclass(repr=False)
class Report:
    """`str()` is for a terminal. A notebook shows the page that `html()` gives."""

    placements: list[Placement] = field(default_factory=list)  # one for each graph
    breaks: list[events.Break] = field(default_factory=list)  # fallbacks too: see `kind`
    guards: list[str] = field(default_factory=list)
    retranslations: list[Retranslation] = field(default_factory=list)
    result: Any = None  # of the last call, for `explain`

    @property
    def graphs(self) -> list[FunctionGraph]:
        return [placement.captured.graph for placement in self.placements]

    def record(self, event: events.Event) -> None:
        match event:
            case events.Break():
                self.breaks.append(event)
            case events.Captured():
                self.placements.append(Placement(event))
            case events.Guarded(guards):
                self.guards += map(str, guards)
            case events.Started(function, failure) if failure:
                self.retranslations.append(Retranslation(function, str(failure.guard), failure.expected, failure.found))

    def as_dict(self) -> dict[str, Any]:
        """Plain data, for JSON."""
        return {
            "format": 1,
            "graphs": list(map(_graph_as_dict, self.placements)),
            "breaks": [{**asdict(each), "source": each.source} for each in self.breaks],
            "retranslations": list(map(asdict, self.retranslations)),
            "guards": self.guards,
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

    def run(*args: Any, **kwargs: Any) -> Report:
        with events.listening(report.record):
            report.result = dispatcher(*args, **kwargs)
        return report

    return run
