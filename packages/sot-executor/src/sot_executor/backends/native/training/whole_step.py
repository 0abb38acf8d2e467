"""`backward` and `clear_gradient` within a region, so that a whole step of training is one program.

The gradients are ordinary values, which an optimizer's ops go on to read. The engine never runs: after the program,
each gradient that is still wanted is put in its leaf, and each result is given a history that is used up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from sot_executor.backends.native.aliases import Alias, Storage
from sot_executor.backends.native.regions import Region, Uses
from sot_executor.backends.native.rules.context import need
from sot_executor.backends.native.training.builder import TrainingBuilder
from sot_executor.graph import Node, Var
from sot_executor.ops.gradients import BACKWARD, CLEAR
from sot_executor.paddle_abi import bridge
from sot_kernels import Size, Value, ops
from sot_kernels.autodiff import Step, backpropagate, history, record


class StepBuilder(TrainingBuilder):
    def __init__(self, hint: Callable[[Size], int], used: Uses) -> None:
        super().__init__(hint, used)
        self._deposits: dict[Var, tuple[Node, Var]] = {}  # for a gradient: the node that made it, and its leaf
        self._spent: dict[Var, Node] = {}  # with the node that made it

    def _add(self, node: Node, grad_enabled: bool) -> None:
        if node.op == BACKWARD:
            self._add_backward(node, *node.args)
        elif node.op == CLEAR:
            self._add_clearing(node, *node.args)
        else:
            # These have no step, and come to have their place in Paddle's graph only when the region is over.
            is_apart = any(x in self._spent or x in self._deposits for x in node.operands())
            need(not is_apart or all(var.stop_gradient or var in node.writes for var in node.results()))
            super()._add(node, grad_enabled)

    def _add_backward(
        self,
        node: Node,
        vacant: Sequence[Var],
        filled: Sequence[Var],
        sums: Sequence[Var],
        roots: Sequence[Var],
        seeds: Sequence[Var],
        retain_graph: bool,
    ) -> None:
        need(all(var in self._steps for var in (*vacant, *filled, *roots)) and None not in node.result)
        start = self._start(roots, seeds)
        found = backpropagate(start, start.value, (), lambda _, x: x.value)
        need(found.keys() == {self._steps[var] for var in (*vacant, *filled)})
        made = {var: found[self._steps[leaf]] for leaf, var in zip(vacant, node.result, strict=True)}
        need(all((var.dtype, var.shape) == (leaf.dtype, leaf.shape) for leaf, var in zip(vacant, made, strict=True)))
        totals = [(self._value(total), found[self._steps[leaf]]) for leaf, total in zip(filled, sums, strict=True)]
        need(all(total.type == gradient.type for total, gradient in totals))
        passed = set(history([start]))
        left = [var for var, step in self._steps.items() if step.edges and step not in passed]
        need(retain_graph or not any(map(self._used.after(node), left)))

        self._update(sums, [total + gradient for total, gradient in totals], sums)
        self._aliases |= {var: Alias(Storage(var, gradient)) for var, gradient in made.items()}
        self._deposits |= {var: (node, leaf) for leaf, var in zip(vacant, made, strict=True)}
        if not retain_graph:
            self._spent |= {var: self._origins[step] for var, step in self._steps.items() if step.edges}
            self._forget_steps()

    def _start(self, roots: Sequence[Var], seeds: Sequence[Var]) -> Step:
        """One step from which each root gets its seed."""
        steps = [self._steps[var] for var in roots]
        given = [self._value(var) for var in seeds] or [ops.const(1, *step.value.type) for step in steps]
        need([seed.type for seed in given] == [step.value.type for step in steps])
        return record(ops.const(0, "float32", ()), steps, lambda *_: given)

    def _add_clearing(self, node: Node, leaf: Var, gradient: Var, set_to_zero: bool, was_absent: bool) -> None:
        if gradient in self._deposits:
            storage, is_used = self._aliases[gradient].storage, self._used.after(node)
            need(not any(alias.storage is storage and is_used(var) for var, alias in self._aliases.items()))
            if was_absent and not set_to_zero:
                del self._deposits[gradient]  # nothing can tell that it was ever there
                return
        else:
            need(bool(self._steps) and not self._used.after(node)(gradient))  # or else the region may as well end
            old = self._value(gradient)
            self._value(leaf)
            if set_to_zero:  # for the sake of any other input that shares its memory
                self._update([gradient], [ops.const(0, *old.type)], [gradient])
        self._extras[node].append(node)

    def _value(self, var: Var) -> Value:
        value = self._argument(var)
        assert isinstance(value, Value)
        return value

    def finish(self, escapes: Callable[[Var], bool]) -> Iterator[Region | Node]:
        for gradient, (node, leaf) in self._deposits.items():
            self._extras[node].append(Node("deposit", bridge.deposit, (leaf, gradient, gradient.stop_gradient)))
        return super().finish(lambda var: escapes(var) or var in self._deposits)

    def _with_pieces(self, region: Region) -> Region:
        for var in filter(self._spent.__contains__, region.outputs):
            self._extras[self._spent[var]].append(Node("spend", bridge.spender(var.dtype), (var,), result=var))
        return super()._with_pieces(region)
