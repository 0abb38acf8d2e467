"""Where a graph's time goes: it is compiled with a stopwatch, and run a few times on copies of its inputs."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import paddle

import sot_hook
from sot_executor.backends.choices import BUILT_IN
from sot_executor.base.options import Compiled
from sot_executor.graph import FunctionGraph, Node
from sot_executor.graph.ir import leaves
from sot_executor.ops import traits_of
from sot_executor.reporting import events, progress, timing
from sot_executor.tools import rehearsal

_RUNS = 3  # the fastest counts, and the first one warms the caches
_FLOPS_FOR_A_BYTE = 4  # below this, a core waits for memory


@dataclasses.dataclass(frozen=True)
class Row:
    """All the runs of one kernel for one line."""

    ops: tuple[str, ...]
    filename: str
    lineno: int
    kernel: str
    runs: int
    milliseconds: float
    flops: int = 0
    nbytes: int = 0

    @property
    def gflops(self) -> float:
        return self.flops / self.milliseconds / 1e6

    @property
    def gigabytes_per_second(self) -> float:
        return self.nbytes / self.milliseconds / 1e6

    @property
    def is_arithmetic(self) -> bool:
        return self.flops > _FLOPS_FOR_A_BYTE * self.nbytes


def merged(rows: Iterable[Row]) -> list[Row]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.ops, row.filename, row.lineno, row.kernel].append(
            (row.runs, row.milliseconds, row.flops, row.nbytes)
        )
    sums: Any = ((*key, *map(sum, zip(*figures, strict=True))) for key, figures in groups.items())
    return sorted((Row(*fields) for fields in sums), key=lambda row: -row.milliseconds)


def time_graph(captured: events.Captured) -> list[Row]:
    """Nothing for a user's backend, or a graph that cannot run again unseen on what is left of its inputs."""
    if captured.backend in BUILT_IN and rehearsal.is_unseen(captured.graph):
        with (
            contextlib.suppress(Exception),
            sot_hook.intercept(None),
            progress.showing(f"timing {captured.graph.name}"),
        ):
            return contextvars.copy_context().run(_time_graph, captured)
    return []


def _time_graph(captured: events.Captured) -> list[Row]:
    graph, laps = captured.graph, list[timing.Lap]()
    timing.laps.set(laps)
    timed = FunctionGraph(graph.inputs, [_timed(node, laps) for node in graph.nodes], graph.outputs, graph.name)
    with paddle.set_grad_enabled(captured.records_gradients):
        compiled = BUILT_IN[captured.backend].compile(timed, captured.examples)
        seconds, fastest = min((_run(captured, compiled, laps) for _ in range(_RUNS)), key=lambda run: run[0])
    rest = timing.Lap(("the rest",), None, "between kernels, and in Paddle's own programs and gradients", 0, 0, 0)
    rest = rest._replace(seconds=seconds - sum(lap.seconds for lap in fastest))
    return [_row(lap) for lap in (*fastest, rest) if lap.ops]


def _run(captured: events.Captured, compiled: Compiled, laps: list[timing.Lap]) -> tuple[float, list[timing.Lap]]:
    with rehearsal.of(captured.graph, captured.examples) as (inputs, _):
        laps.clear()
        start = time.perf_counter()
        results = compiled(*inputs.values())
        seconds, forward = time.perf_counter() - start, len(laps)
        backward = rehearsal.backward_pass(captured.graph, (x for x in results if x._is_initialized()))
        start = time.perf_counter()
        backward()
        seconds += time.perf_counter() - start
    return seconds, [*laps[:forward], *(lap._replace(kernel=f"backward: {lap.kernel}") for lap in laps[forward:])]


def _timed(node: Node, laps: list[timing.Lap]) -> Node:
    is_view = traits_of(node).view

    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = node.target(*args, **kwargs)
        seconds = time.perf_counter() - start
        tensors = [x for x in leaves([args, [*kwargs.values()], result]) if isinstance(x, paddle.Tensor)]
        nbytes = 0 if is_view else sum(int(x.size) * x.element_size() for x in tensors if x._is_initialized())
        laps.append(timing.Lap((node.op,), node.location, "replayed", seconds, 0, nbytes))
        return result

    return node if node.stateful else dataclasses.replace(node, target=call)


def _row(lap: timing.Lap) -> Row:
    filename, lineno = dataclasses.astuple(lap.location) if lap.location else ("", 0)
    ops = tuple(op.removeprefix("Tensor.").strip("_") for op in lap.ops)
    return Row(ops, filename, lineno, lap.kernel, 1, max(lap.seconds * 1e3, 1e-6), lap.flops, lap.nbytes)
