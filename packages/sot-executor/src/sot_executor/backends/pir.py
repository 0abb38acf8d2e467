"""The `pir` backend: a graph as one program on Paddle's static executor, compiled by CINN where there is one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec

from sot_executor.counters import counts
from sot_executor.graph import FunctionGraph, Input, Node, Opaque, Symbol, Var
from sot_executor.graph.comparison import difference
from sot_executor.graph.ir import leaves
from sot_executor.ops.modes import GRAD
from sot_executor.ops.table import RULES
from sot_executor.options import Compiled
from sot_executor.static.program import NotStaticError, build, check_writes


def compile_pir(graph: FunctionGraph, example_inputs: Sequence[Any]) -> Compiled:
    try:
        program = _Program(graph)
    except NotStaticError:
        return graph.replay
    return program if program.agrees_with_replay(example_inputs) else graph.replay


def replayed_nodes(graph: FunctionGraph) -> dict[Node, str]:
    try:
        _Program(graph)
    except NotStaticError as error:
        return dict.fromkeys(graph.nodes, f"the graph cannot be one program: {error}")
    return {}


class _Program:
    def __init__(self, graph: FunctionGraph) -> None:
        _check_is_pure(graph)
        self._graph = graph
        self._modes = [node.args[0] for node in graph.nodes if node.stateful]
        # The executor drops ops whose results nobody wants, but eager code would meet their errors.
        checked = [var for node in graph.nodes if node.fallible for var in node.results() if var.dtype != "void"]
        wanted = [*graph.outputs, *(var for var in checked if var not in graph.outputs)]
        if not wanted:
            raise NotStaticError(graph.nodes[0], "and the rest of its graph compute nothing that is used")
        self._run = _as_static_function(graph, wanted)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        with paddle.no_grad():
            results = self._run([_as_tensor(obj) for obj in inputs])
        if self._modes:
            GRAD.set(self._modes[-1])
        counts["pir_runs"] += 1
        outputs = results[: len(self._graph.outputs)]
        for output in outputs:
            output.stop_gradient = True
        return outputs  # type: ignore[no-any-return]

    def agrees_with_replay(self, inputs: Sequence[Any]) -> bool:
        """The two modes share their kernels but not their front ends, so one comparison finds a misread argument."""
        mode, runs = GRAD.get(), counts["pir_runs"]
        try:
            expected = self._graph.replay(*inputs)
            return not any(map(difference, expected, self(*inputs)))
        except Exception:
            return False
        finally:
            GRAD.set(mode)
            counts["pir_runs"] = runs


def _check_is_pure(graph: FunctionGraph) -> None:
    check_writes(graph)
    bases: dict[Var, Var] = {}
    for node in graph.nodes:
        operands = list(node.operands())
        problems = {
            "draws random numbers": node.random,
            "changes a mode": node.stateful and node.op != GRAD.op,
            "checks a condition": node.op == "expect",
            "takes a float that varies": any(isinstance(x, Symbol) and isinstance(x.hint, float) for x in operands),
            "takes an object": any(isinstance(x, Opaque) and x.kind != "ndarray" for x in operands),
            "changes an input": any(old in graph.inputs for old in node.renames),
            "records gradients": any(not var.stop_gradient for var in node.results()),
        }
        if problem := next((problem for problem, applies in problems.items() if applies), None):
            raise NotStaticError(node, problem)
        if node.op in RULES and RULES[node.op].view and isinstance(source := next(leaves(node.args), None), Var):
            bases.update(dict.fromkeys(node.results(), bases.get(source, source)))
    owners: list[Input] = [*graph.inputs, *(bases.get(var, var) for var in graph.outputs)]
    for node in graph.nodes:
        if any(var in bases and var in graph.outputs and owners.count(bases[var]) > 1 for var in node.results()):
            raise NotStaticError(node, "returns a view of a tensor that is used elsewhere")


def _as_static_function(graph: FunctionGraph, wanted: Sequence[Var]) -> Callable[..., Any]:
    refusals: list[NotStaticError] = []

    def program(inputs: list[Any]) -> list[Any]:
        try:
            return build(graph, inputs, wanted)
        except NotStaticError as refusal:
            refusals.append(refusal)  # Paddle wraps what passes through it
            raise

    static: Any = paddle.jit.to_static(
        paddle.jit.not_to_static(program),
        input_spec=[[_spec(name) for name in graph.inputs]],
        full_graph=True,
        backend="CINN" if paddle.base.core.is_compiled_with_cinn() else None,
    )
    try:
        with warnings.catch_warnings(action="ignore"), paddle.no_grad():
            static.eval()
            _ = static.concrete_program
    except Exception as error:
        raise (refusals or [NotStaticError(graph.nodes[0], f"and the rest were refused ({type(error).__name__})")])[
            0
        ] from None
    return static  # type: ignore[no-any-return]


def _spec(name: Input) -> InputSpec:
    if isinstance(name, Symbol):
        return InputSpec([], "int64", name.name, stop_gradient=True)
    return InputSpec(
        [size if isinstance(size, int) else None for size in name.shape], name.dtype, name.name, stop_gradient=True
    )


def _as_tensor(obj: Any) -> paddle.Tensor:
    if isinstance(obj, paddle.Tensor):
        return obj.detach()  # so that the executor neither takes it for a parameter nor makes it contiguous
    return paddle.to_tensor(obj if isinstance(obj, np.ndarray) else np.array(obj, "int64"))
