"""`create_graph` through a compiled backward pass.

It is known only once that pass runs, and Paddle's engine cannot be entered again from there to rebuild its own
nodes. So the gradients get a history from the same steps, which NumPy evaluates. That is slow, and happens once:
the region then retires.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle

from sot_executor.backends.native.autograd.grad_nodes import GradNode
from sot_executor.backends.native.autograd.tape import Tape
from sot_executor.backends.native.rules.registry import DERIVATIVES
from sot_executor.paddle_abi import bridge, engine
from sot_executor.paddle_abi.bridge import Tensor
from sot_kernels import Program, Value, evaluate, ops, param
from sot_kernels.autodiff import Step, ancestors, differentiate, history, replace_equal


@dataclass(slots=True)
class Inputs:
    """The arguments of one run of a forward program."""

    program: Program
    scalars: Sequence[Any]  # the sizes, then the floats
    tensors: Sequence[Tensor]
    versions: Sequence[int]

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.program.size_names, self.scalars, strict=False))

    def evaluate(self, values: Sequence[Value], at_hand: Mapping[Value, Tensor]) -> list[Tensor]:
        """What is not `at_hand`, as the saved tensors and the seeds are, is computed from the inputs."""
        program, floats = self.program, self.scalars[len(self.program.size_names) :]
        stand_ins = {value: param(*value.type) for value in at_hand}
        values = replace_equal(values, stand_ins)
        params = [value for value in ancestors(values) if value.op == "param"]
        given = dict(zip(program.params, (*floats, *self.tensors), strict=True))
        given |= zip(stand_ins.values(), at_hand.values(), strict=True)
        versions = dict(zip(program.params[len(floats) :], self.versions, strict=True))
        if any(x in program.updates or given[x]._inplace_version() != versions[x] for x in params if x in versions):
            raise RuntimeError("a higher derivative needs an input of translated code that has been overwritten")
        arrays = evaluate(Program(params, values), *(np.array(given[x]) for x in params), **self.sizes())
        return [paddle.to_tensor(array, place=paddle.CPUPlace()) for array in arrays]


def with_history(
    inputs: Inputs,
    saved: Mapping[Value, Tensor],
    tape: Tape,
    grad_node: GradNode,
    sources: Mapping[Step, Tensor],
    seed: Tensor,
    gradients: Sequence[Tensor],
) -> Sequence[Tensor]:
    """The `gradients` of the node's `sources`, which came from the gradient `seed` of its root, made differentiable."""
    edges: dict[Step, set[Step]] = {source: set() for source in sources}
    for step in grad_node.steps:
        if (row := DERIVATIVES.get(tape.origins[step].op)) is None or not row.fills_zeros:
            continue
        kept = {source for x in tape.kept[step] for source in grad_node.behind.get(x, ())}
        for source in grad_node.behind[step]:
            edges[source] |= kept
    return _pull(inputs, saved, grad_node.steps[0], sources, edges, seed, create_graph=True, tensors=gradients)


def _pull(
    inputs: Inputs,
    at_hand: Mapping[Value, Tensor],
    root: Step,
    known: Mapping[Step, Tensor],
    edges: Mapping[Step, Collection[Step]],
    seed: Tensor,
    create_graph: bool,
    tensors: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The gradient of each key of `edges`. It depends on that key's value, and on whatever it is computed from."""
    start = Step(param(*root.value.type), varies=engine.node_address(seed) != 0)
    at_hand, known = {**at_hand, start.value: seed}, {**known, start: seed}
    found = zip(differentiate([(root, start)], list(edges), known), edges, strict=True)
    steps = [step or Step(ops.const(0, *source.value.type), varies=False) for step, source in found]
    tensors = tensors or inputs.evaluate([step.value for step in steps], at_hand)
    if not create_graph:
        return tensors
    results = []
    for step, tensor, others in zip(steps, tensors, edges.values(), strict=True):
        reached = {*history([step], known), *others}
        ends = [end for end in known if end in reached and end.varies]
        backward = partial(_pull, inputs, at_hand, step, known, dict.fromkeys(ends, ends))
        results.append(bridge.attach(tensor, [known[end] for end in ends], backward) if ends else tensor)
    return results
