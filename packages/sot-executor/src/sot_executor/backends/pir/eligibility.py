"""Which graphs a static program can stand for, with nothing observable lost."""

from __future__ import annotations

import threading

from sot_executor.backends.pir.static_program import NotStaticError, check_writes
from sot_executor.graph import FunctionGraph, Input, Node, Opaque, Symbol, Var
from sot_executor.graph.ir import leaves
from sot_executor.ops.modes import GRAD
from sot_executor.ops.table import RULES


def is_only_thread() -> bool:
    """Threads share Paddle's executors and its switch to static mode. Daemons, such as a notebook's, do not count."""
    main = threading.main_thread()
    return threading.current_thread() is main and all(each is main or each.daemon for each in threading.enumerate())


def check(graph: FunctionGraph) -> None:
    if not is_only_thread():
        raise NotStaticError("Paddle's static executor is not safe with several threads")
    check_writes(graph)
    for node in graph.nodes:
        if problem := next((problem for problem, applies in _problems(graph, node).items() if applies), None):
            raise NotStaticError.at(node, problem)
    _check_views(graph)
    if sum(not var.stop_gradient for var in graph.outputs) > 1:
        raise NotStaticError("several of its results have gradients, which may be asked for one at a time")


def _problems(graph: FunctionGraph, node: Node) -> dict[str, bool]:
    operands = list(node.operands())
    return {
        "draws random numbers": node.random,
        "changes a mode": node.stateful and node.op != GRAD.op,
        "depends on the strides of a tensor": node.by_strides,
        "calls `paddle.grad`": node.op == "grad",
        "calls `backward`": node.op == "backward",
        "checks a condition": node.op == "expect",
        "takes a float that varies": any(isinstance(x, Symbol) and isinstance(x.hint, float) for x in operands),
        "takes an object": any(isinstance(x, Opaque) and x.kind != "ndarray" for x in operands),
        "changes an input": any(old in graph.inputs for old in node.renames),
        "changes a tensor that has a gradient": any(
            not var.stop_gradient for var in (*node.writes, *node.renames.values())
        ),
        "makes a tensor that has a gradient": any(not var.stop_gradient for var in node.results())
        and all(x.stop_gradient for x in operands if isinstance(x, Var)),
    }


def _check_views(graph: FunctionGraph) -> None:
    bases: dict[Var, Var] = {}
    for node in graph.nodes:
        if node.op in RULES and RULES[node.op].view and isinstance(source := next(leaves(node.args), None), Var):
            bases.update(dict.fromkeys(node.results(), bases.get(source, source)))
    owners: list[Input] = [*graph.inputs, *(bases.get(var, var) for var in graph.outputs)]
    for node in graph.nodes:
        if any(var in bases and var in graph.outputs and owners.count(bases[var]) > 1 for var in node.results()):
            raise NotStaticError.at(node, "returns a view of a tensor that is used elsewhere")
