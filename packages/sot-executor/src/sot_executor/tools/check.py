"""Comparing each compiled graph with `replay`, every time that it runs: results, gradients and updates in place."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from sot_executor.base.options import Compiled
from sot_executor.graph import FunctionGraph, Var
from sot_executor.graph.comparison import difference
from sot_executor.tools import rehearsal

Observed = dict[str, paddle.Tensor]  # by a description that a user can follow

# Rounding is estimated by moving the inputs this many units in the last place, up and down, in three patterns.
_PERTURBATIONS = [(seed, ulps) for seed in range(3) for ulps in (8, -8)]
_MARGIN = 10  # a difference counts if it is this many times that estimate


class Checker:
    """A wrapper for `backends.choices.wrapping`. It works on copies, and leaves the real run as it was."""

    def __init__(self) -> None:
        self.graphs = self.runs = 0
        self.first_difference: str | None = None

    def __str__(self) -> str:
        if self.first_difference or self.runs:
            return self.first_difference or f"no difference from replay (graphs: {self.graphs}, runs: {self.runs})"
        return "no compiled graph ran: a graph is compiled when it is needed a second time"

    def __call__(self, graph: FunctionGraph, compiled: Compiled) -> Compiled:
        if compiled is graph.replay:
            return compiled
        self.graphs += 1

        def run(*inputs: Any) -> Sequence[Any]:
            if not self.first_difference and rehearsal.is_unseen(graph):
                with contextlib.suppress(Exception):  # which the real run is about to raise
                    self.first_difference = _compare(graph, compiled, inputs)
                    self.runs += 1
            return compiled(*inputs)

        return run


def _compare(graph: FunctionGraph, compiled: Compiled, inputs: Sequence[Any]) -> str | None:
    expected, found = _observe(graph, graph.replay, inputs), _observe(graph, compiled, inputs)
    if missing := [name for name in expected | found if (name in expected) != (name in found)]:
        return f"{graph.name} differs from replay: {missing[0]} exists in only one of the two\n{graph}"
    problems = {name: problem for name in expected if (problem := difference(expected[name], found[name]))}
    # A gradient that cancels to nothing, or one behind a kink, is all rounding. So is Adam's step along it.
    nearby = [_observe(graph, graph.replay, inputs, each) for each in _PERTURBATIONS] if problems else []
    for name, problem in problems.items():
        if _distance(expected[name], found[name]) > _MARGIN * max(_distance(expected[name], x[name]) for x in nearby):
            return f"{graph.name} differs from replay: {name} {problem}\n{graph}"
    return None


def _observe(
    graph: FunctionGraph, run: Compiled, inputs: Sequence[Any], perturbation: tuple[int, int] | None = None
) -> Observed:
    """All that one run does, on copies of the inputs."""
    given = dict(zip(graph.inputs, inputs, strict=True))
    writes = any(node.writes for node in graph.nodes)
    before = {var: _perturbed(x.detach(), perturbation) for var, x in given.items() if isinstance(var, Var)}
    with rehearsal.of(graph, inputs, before) as (copies, leaves):
        results = dict(zip(graph.outputs, run(*copies.values()), strict=True))
        results = {var: x for var, x in results.items() if x._is_initialized() and x.is_dense()}
        observed = {_describe(graph, var): x.detach().clone() for var, x in results.items()}
        rehearsal.backward_pass(graph, results.values())()
    names = {var: f"{var} ({given[var].name})" for var in leaves}
    for var, leaf in leaves.items():
        if (total := leaf._grad_ivar()) is not None and total.is_dense():
            observed[f"the gradient of {names[var]}"] = total
    for var, old in before.items() if writes else ():
        new = copies[var].detach()  # an optimizer's step is lost in the tolerance for the weight itself
        is_comparable = old.is_floating_point() and (old.dtype, old.shape) == (new.dtype, new.shape)
        observed[f"the update of {names[var]}"] = new - old if is_comparable else new
    return observed


def _perturbed(x: paddle.Tensor, perturbation: tuple[int, int] | None) -> paddle.Tensor:
    if perturbation is None or not x.is_floating_point():
        return x
    seed, ulps = perturbation
    data = x.astype("float64").numpy()
    shift = np.random.default_rng(seed).uniform(-1, 1, data.shape) * ulps * paddle.finfo(x.dtype).eps
    moved = np.where(data == np.round(data), data, data * (1 + shift))  # whole numbers may be labels or masks
    return paddle.to_tensor(moved, place=x.place).astype(x.dtype)


def _distance(expected: paddle.Tensor, found: paddle.Tensor) -> float:
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return np.inf
    want, got = (x.astype("complex128" if x.is_complex() else "float64").numpy() for x in (expected, found))
    differs = ~np.isclose(want, got, rtol=0, atol=0, equal_nan=True)
    return float(np.nan_to_num(np.abs(want[differs] - got[differs]), nan=np.inf, posinf=np.inf).max(initial=0))


def _describe(graph: FunctionGraph, var: Var) -> str:
    node = next((node for node in reversed(graph.nodes) if var in node.results()), None)
    return f"{var}, from {node.op} at {node.location}," if node else str(var)
