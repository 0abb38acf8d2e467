"""What is gathered from the events of translations, for a report."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import paddle

from sot_executor.backends.choices import BUILT_IN
from sot_executor.graph import FunctionGraph, Node
from sot_executor.ops.frozen import weights_of
from sot_executor.reporting import events
from sot_executor.tools.explain.times import Row, merged, time_graph
from sot_executor.tools.explain.weights import WeightRow
from sot_executor.weights.stored import Stored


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

    @cached_property
    def times(self) -> list[Row]:
        return time_graph(self.captured)


@dataclass(repr=False)
class Findings:
    placements: list[Placement] = field(default_factory=list)  # one for each graph
    breaks: list[events.Break] = field(default_factory=list)  # fallbacks too: see `kind`
    guards: list[str] = field(default_factory=list)
    retranslations: list[Retranslation] = field(default_factory=list)
    frozen: list[Stored] = field(default_factory=list)  # the weights of the target

    @property
    def graphs(self) -> list[FunctionGraph]:
        return [placement.captured.graph for placement in self.placements]

    @property
    def times(self) -> list[Row]:
        """Where the time goes if each graph runs once, longest first. The first use compiles them, and runs them."""
        return merged(row for placement in self.placements for row in placement.times)

    @property
    def weights(self) -> list[WeightRow]:
        """Those of frozen layers."""
        read = (stored for graph in self.graphs for stored in weights_of(graph))
        return list(map(WeightRow.of, dict.fromkeys([*self.frozen, *read])))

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
