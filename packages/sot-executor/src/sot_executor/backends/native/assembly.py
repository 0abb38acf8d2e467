"""One Python function for a graph: calls of native regions, with replayed nodes between them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from sot_executor.backends import recomputation
from sot_executor.backends.native.binding import Bound
from sot_executor.backends.native.constants import bind_with_constants
from sot_executor.backends.native.dropout import with_masks
from sot_executor.backends.native.lowering import records_gradient
from sot_executor.backends.native.planning import plan
from sot_executor.backends.native.regions import Region
from sot_executor.backends.native.training.compiled import Forward, compile_training
from sot_executor.base.script import Script, tuple_of
from sot_executor.graph import FunctionGraph, Input, Node, Var
from sot_executor.graph.replay import mentions, write_node
from sot_executor.ops.registry import traits_of
from sot_executor.paddle_abi import bridge, engine


def assemble(graph: FunctionGraph) -> Script:
    """A function of the graph's inputs. It has no lines if nothing is worth compiling."""
    script = Script("native")
    lowered = with_masks(graph)
    parts = [part if isinstance(part, Region) else part.node for part in plan(lowered)]
    regions = [part for part in parts if isinstance(part, Region)]
    if not regions:
        return script

    is_recomputed = graph.is_recomputed and any(x.grad_nodes for x in regions) and all(map(_can_be_recomputed, parts))
    calls: dict[int, Bound] = {}
    forwards: list[Forward] = []
    for position, part in enumerate(parts):
        if isinstance(part, Region) and part.grad_nodes:
            parts[position], forward = compile_training(part, is_recomputed)
            calls[position] = forward
            forwards.append(forward)
        elif isinstance(part, Region):
            calls[position] = bind_with_constants(part.program, len(part.numbers), part.layouts)

    if any(region.grad_nodes for region in regions) or (lowered is not graph and bridge.is_available()):
        _write_check_for_hooks(script, graph, forwards if is_recomputed else ())
    touched = [_locals(part) for part in parts]
    last_use = {var: position for position, names in enumerate(touched) for var in names}
    kept = {*graph.inputs, *graph.outputs}
    for position, part in enumerate(parts):
        if isinstance(part, Region):
            _write_region(script, part, calls[position], [name for name in graph.inputs if not isinstance(name, Var)])
        else:
            write_node(script, part)
        # Not `del`: which of a region's names are bound depends on whether it ran or was replayed.
        if dead := [var.name for var in touched[position] if last_use[var] == position and var not in kept]:
            script.line(f"{' = '.join(dead)} = None")
    script.line(f"return {tuple_of(var.name for var in graph.outputs)}")
    return script


def _can_be_recomputed(part: Region | Node) -> bool:
    """Paddle's nodes would keep what they save, and a region may have to run once more than eager code does."""
    if isinstance(part, Region):
        return not part.program.updates
    return not part.writes and (traits_of(part).view or not records_gradient(part))


def _write_check_for_hooks(script: Script, graph: FunctionGraph, recomputed: Sequence[Forward]) -> None:
    """Hooks can tell Paddle's own nodes from ours: by the tensors that are saved, and by the order of gradients."""
    varying = [var.name for var in graph.inputs if isinstance(var, Var) and not var.stop_gradient]
    hooks = f"{script.constant(engine.count_gradient_hooks, 'count_hooks')}({tuple_of(varying)})"
    packs = script.constant(engine.pack_hook(), "pack_hook")
    if recomputed:
        packs += f" and not {script.constant(partial(_take_over, recomputed), 'take_over')}()"
    with script.block(f"if {hooks} > 1 or {packs}"):
        script.line(f"return {script.constant(graph, 'graph')}({', '.join(map(str, graph.inputs))})")


def _take_over(forwards: Sequence[Forward]) -> bool:
    return not any(forward.is_retired for forward in forwards) and recomputation.take_over()


def _locals(part: Region | Node) -> list[Var]:
    if isinstance(part, Node):
        return mentions(part)
    views = [var for node in part.afterwards() for var in mentions(node)]
    return list(dict.fromkeys([*part.tensors, *part.outputs, *part.escaping, *views]))


def _write_region(script: Script, region: Region, call: Bound, others: Sequence[Input]) -> None:
    scalars = [*region.program.size_names, *map(str, region.numbers)]
    arguments = ", ".join([*scalars, *map(str, region.tensors)])
    found = dict.fromkeys(symbol for node in region.nodes for symbol in node.sizes_from_data())
    inputs = [*others, *found, *region.tensors]
    replay = FunctionGraph(inputs, region.nodes, region.escaping, "region")

    script.line(f"results_ = {script.constant(call, 'region')}({arguments})")
    with script.block("if results_ is None"):
        replayed = f"{script.constant(replay, 'replay')}({', '.join(map(str, inputs))})"
        script.line(f"{tuple_of(map(str, region.escaping))} = {replayed}")
    with script.block("else"):
        script.line(f"{tuple_of(map(str, region.outputs))} = results_")
        script.line("del results_")
        for var, writes in region.versions.items():
            for _ in range(writes):
                script.line(f"{var}._bump_inplace_version()")
        for node in region.afterwards():
            write_node(script, node)
