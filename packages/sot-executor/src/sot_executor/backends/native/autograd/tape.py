"""The gradient tape: a step for each tensor of a region that Paddle's autograd would know about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sot_executor.backends.native.aliases import Alias
from sot_executor.backends.native.autograd.formulas import Formula
from sot_executor.backends.native.lowering import Call, Lowering, tensors_of
from sot_executor.backends.native.rules.context import View, need
from sot_executor.backends.native.rules.registry import DERIVATIVES
from sot_executor.graph import Node, Var
from sot_kernels import ops
from sot_kernels.autodiff import Step, differentiate, history, record

OUTSIDE = "its history goes through an op that is not compiled"


class Tape:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.steps: dict[Var, Step] = {}
        self.freed: dict[Var, Step] = {}  # by a backward pass within the region
        self.aliases: dict[Step, Alias] = {}
        self.origins: dict[Step, Node] = {}
        self.kept: dict[Step, list[Step]] = {}  # what Paddle's node for each step would keep
        self.forgotten: dict[Step, Step] = {}  # an operand that counts as ones unless its gradient is wanted

    def record(self, call: Call) -> None:
        """Add the steps of a node's operands and results, or raise and change nothing."""
        need(call.node.op in DERIVATIVES, "the compiler has no derivative for this op")
        names = tensors_of(call.node)
        steps = {var: self._step(var) for var in names}
        operands = [steps[var] for var in names]
        need(any(step.varies for step in operands), "it makes a new leaf")
        kept, forgotten = {}, {}
        for position, (var, item) in enumerate(zip(call.results, call.items, strict=True)):
            if not self.lowering.liveness.is_used(var):
                continue
            value = item.read(operands[0].value) if isinstance(item, View) else item
            formula = Formula(self.lowering, call, position, value, operands)
            need(not formula.is_faulty(), "Paddle's gradient for these arguments is not the derivative")
            step = record(value, operands, formula.derivative)
            # Paddle would give a gradient, if only of zeros, where we have none.
            need(len(step.edges) == sum(operand.varies for operand in operands), "an argument has no derivative")
            need(step.value.is_float and not var.stop_gradient, "one of its results has no gradient")
            steps[var], kept[step] = step, formula.kept(step)
            if (at := formula.forgotten()) is not None and operands[at].varies:
                forgotten[step] = operands[at]
        self.forgotten |= forgotten
        self._commit(call.node, steps, kept, call.results)

    def differentiate(
        self, node: Node, inputs: Sequence[Var], outputs: Sequence[Var], seeds: Sequence[Var], **_: bool
    ) -> None:
        """`paddle.grad`, whose results are steps themselves."""
        need(all(var in self.steps and var not in outputs for var in inputs), OUTSIDE)
        need(all(var in self.steps and self.steps[var].edges for var in outputs), OUTSIDE)
        pairs = zip(seeds, outputs, strict=False)
        need(all((x.dtype, x.shape) == (y.dtype, y.shape) for x, y in pairs), "`grad_outputs` are unlike the outputs")
        steps, roots = {var: self._step(var) for var in seeds}, [self.steps[var] for var in outputs]
        starts = [steps[var] for var in seeds] or [Step(ops.const(1, *y.value.type), varies=False) for y in roots]
        found = differentiate(list(zip(roots, starts, strict=True)), [self.steps[var] for var in inputs])
        results: dict[Var, Step] = {}
        for var, step in zip(node.result, found, strict=True):
            need((var is None) == (step is None), "Paddle gives zeros for an input that the outputs do not depend on")
            if step is not None:
                is_own = step.varies and step not in results.values()
                need(var.stop_gradient or is_own, "one of its gradients is constant, or the same as another")
                results[var] = Step(step.value, varies=False) if var.stop_gradient else step
        # The nodes of gradients keep what the nodes that they came from keep.
        held = {*starts[: len(seeds)], *(x for some in self.kept.values() for x in some)}
        new = [step for step in history(results.values()) if step.edges and step not in self.kept]
        for var, step in results.items():
            self.lowering.define(var, step.value)
        self._commit(node, steps | results, {step: [x for x in step.operands if x in held] for step in new}, {})

    def free(self) -> None:
        """What a backward pass does to the graph that it has been through."""
        self.freed |= self.steps
        self.steps.clear()
        self.lowering.read_only.clear()

    def _step(self, var: Var) -> Step:
        return self.steps.get(var) or Step(self.lowering.value(var), not var.stop_gradient)

    def _commit(
        self, node: Node, steps: Mapping[Var, Step], kept: Mapping[Step, list[Step]], new: Mapping[Var, Alias]
    ) -> None:
        self.steps |= steps
        self.kept |= kept
        self.origins |= dict.fromkeys(kept, node)
        self.aliases |= {step: new.get(var) or self.lowering.aliases[var] for var, step in steps.items()}
        self.lowering.read_only.update(self.aliases[step].storage for step in steps.values())
