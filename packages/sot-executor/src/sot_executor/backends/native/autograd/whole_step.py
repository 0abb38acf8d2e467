"""`backward` and `clear_gradient` within a region, so that a whole step of training is one program.

The gradients are ordinary values, which an optimizer's ops go on to read. Paddle's engine never runs: after the
program, each gradient that is still wanted is put in its leaf, and each result is given a history that has been freed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sot_executor.backends.native.autograd.tape import OUTSIDE, Tape
from sot_executor.backends.native.lowering import records_gradient
from sot_executor.backends.native.rules.context import need
from sot_executor.graph import Node, Var
from sot_executor.paddle_abi import bridge
from sot_kernels import Value, ops
from sot_kernels.autodiff import Step, backpropagate, history, record


class WholeStep:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._lowering = tape, tape.lowering
        self.new_gradients: dict[Var, tuple[Node, Var]] = {}  # each with the node that made it, and its leaf
        self._clearings: list[Node] = []

    def check(self, node: Node) -> None:
        """New gradients, and tensors whose history was freed, join Paddle's graph only when the region is over."""
        freed = self._tape.freed
        is_apart = any(x in self.new_gradients or (x in freed and freed[x].edges) for x in node.operands())
        need(not (is_apart and records_gradient(node)), "it continues a history that `backward` has been through")

    def backward(
        self,
        node: Node,
        unfilled: Sequence[Var],
        filled: Sequence[Var],
        sums: Sequence[Var],
        roots: Sequence[Var],
        seeds: Sequence[Var],
        retain_graph: bool,
    ) -> None:
        """The `unfilled` leaves have no gradient yet. Those of the `filled` ones are `sums`, and are added to."""
        steps, lowering = self._tape.steps, self._lowering
        need(all(var in steps for var in (*unfilled, *filled, *roots)) and None not in node.result, OUTSIDE)
        start = self._start(roots, seeds)
        found = backpropagate(start, start.value, (), lambda _, x: x.value)
        need(found.keys() == {steps[var] for var in (*unfilled, *filled)}, OUTSIDE)
        made = dict(zip(node.result, unfilled, strict=True))
        totals = [(lowering.value(old), found[steps[x]]) for x, old in zip(filled, sums, strict=True)]
        alike = all((var.dtype, var.shape) == (leaf.dtype, leaf.shape) for var, leaf in made.items())
        need(alike and all(old.type == new.type for old, new in totals), "a gradient is unlike its leaf")
        passed = set(history([start]))
        left = [var for var, step in steps.items() if step.edges and step not in passed]
        is_needed = any(map(lowering.liveness.after(node), left))
        need(retain_graph or not is_needed, "a tensor with a gradient that is not in its history is used afterwards")

        self._overwrite(sums, [old + new for old, new in totals])
        for gradient, (_, leaf) in [*self.new_gradients.items()]:
            if leaf in unfilled:  # it has been cleared, and nothing can see it once it is replaced
                del self.new_gradients[gradient]
                self._clearings = [each for each in self._clearings if each.arguments["gradient"] is not gradient]
        for var, leaf in made.items():
            lowering.define(var, found[steps[leaf]])
            self.new_gradients[var] = node, leaf
        if not retain_graph:
            self._tape.free()

    def clear(self, node: Node, leaf: Var, gradient: Var, set_to_zero: bool, was_absent: bool) -> None:
        lowering, is_live = self._lowering, self._lowering.liveness.after(node)
        if gradient in self.new_gradients:
            storage = lowering.aliases[gradient].storage
            sharers = (var for var, alias in lowering.aliases.items() if alias.storage is storage)
            need(not any(map(is_live, sharers)), "the gradient that it clears is used afterwards")
            if was_absent and not set_to_zero:
                del self.new_gradients[gradient]  # nothing can tell that it was ever there
                return
        else:
            need(bool(self._tape.steps) and not is_live(gradient), "it does no arithmetic")  # so the region may end
            old = lowering.value(gradient)
            lowering.value(leaf)
            if set_to_zero:  # for the sake of any other input that shares its memory
                self._overwrite([gradient], [ops.const(0, *old.type)])
        self._clearings.append(node)

    def epilogue(self, outputs: Iterable[Var]) -> dict[Node, list[Node]]:
        """What Paddle does in the place of some nodes, once the program has run."""
        calls = defaultdict(list, {node: [node] for node in self._clearings})
        for gradient, (node, leaf) in self.new_gradients.items():
            calls[node].append(Node("deposit", bridge.deposit, (leaf, gradient, gradient.stop_gradient)))
        for var in outputs:
            if (step := self._tape.freed.get(var)) and step.edges:
                calls[self._tape.origins[step]].append(Node("free", bridge.with_spent_history, (var,), result=var))
        return dict(calls)

    def _start(self, roots: Sequence[Var], seeds: Sequence[Var]) -> Step:
        """One step from which each root gets its seed."""
        steps = [self._tape.steps[var] for var in roots]
        given = [*map(self._lowering.value, seeds)] or [ops.const(1, *step.value.type) for step in steps]
        need([seed.type for seed in given] == [step.value.type for step in steps], "a seed is unlike its root")
        return record(ops.const(0, "float32", ()), steps, lambda *_: given)

    def _overwrite(self, gradients: Sequence[Var], contents: Sequence[Value]) -> None:
        for alias, value in self._lowering.updates(gradients, contents, gradients):
            alias.write(value, versioned=False)
