"""The `native` backend: regions of a graph as machine code, and the rest through replay.

The compiler is imported only for a graph that the disk cache does not have.
"""

from __future__ import annotations

from collections.abc import Sequence

import sot_env
from sot_executor.backends.native import background
from sot_executor.backends.native.graph_cache import GraphEntry
from sot_executor.base import collector
from sot_executor.base.options import Compiled
from sot_executor.graph import FunctionGraph, Node
from sot_executor.reporting import timing


def compile_native(graph: FunctionGraph, example_inputs: Sequence[object]) -> Compiled:
    """The code suits any inputs that the graph does, so this does not look at the examples."""
    with collector.Pause():
        is_timed, entry, job = timing.laps.get() is not None, GraphEntry(graph), background.Job()
        if is_timed or (script := entry.read()) is None:
            from sot_executor.backends.native.assembly import assemble

            with job.collecting(sot_env.settings().background_compile and not is_timed):
                script = assemble(graph)
            entry.write(script)
        return job.start(script.compile(map(str, graph.inputs)), graph) if script.lines else graph.replay


def replayed_nodes(graph: FunctionGraph) -> dict[Node, str]:
    """The nodes that Paddle runs, each with the reason."""
    from sot_executor.backends.native import planning

    return planning.replayed_nodes(graph)
