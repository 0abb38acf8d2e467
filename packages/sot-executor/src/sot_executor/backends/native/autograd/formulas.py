"""Applying a row of the table of derivatives to one result of a node."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from sot_executor.backends.native.autograd import faults
from sot_executor.backends.native.lowering import Call, Lowering, listed
from sot_executor.backends.native.rules import RULES
from sot_executor.backends.native.rules.context import View, need
from sot_executor.backends.native.rules.registry import DERIVATIVES, Derivative, Gradients
from sot_executor.graph import Var
from sot_executor.graph.ir import leaves, tensors_in
from sot_kernels import Value, ops
from sot_kernels.autodiff import Step, ancestors, gradients, snapshot, substitute, sum_to


@dataclass(frozen=True)
class Formula:
    lowering: Lowering
    call: Call
    position: int  # of the result
    result: Value
    operands: Sequence[Step]

    def derivative(self, g: Value, out: Value, tensors: Sequence[Value]) -> Sequence[Value | None]:
        row, context, seen = self._row, dataclasses.replace(self.call.context, checks=[]), list(tensors)
        if (at := self.forgotten()) is not None and not self.operands[at].varies:
            seen[at] = ops.const(1, *seen[at].type)
        arguments = self._arguments(seen)
        varying = [x for x, step in zip(tensors, self.operands, strict=True) if step.varies]
        if row.formula is None:
            item = [x for x in listed(RULES[self.call.node.op].apply(context, arguments)) if x is not None][
                self.position
            ]
            spelt = item.read(tensors[0]) if isinstance(item, View) else item
            pulled = gradients(spelt, g, varying)
            if row.saves:
                pulled = _as_computed(pulled, [x for x in ancestors([spelt]) if x.op == row.saves], tensors)
            return list(map(dict(zip(varying, pulled, strict=True)).get, tensors))
        need(self.position == row.result, "a further result of it has a gradient")
        found = cast(Gradients, row.formula.apply(context, arguments, g, out))
        if context.checks:  # the forward pass makes them, since only that can still decline
            values = [self.result, *(step.value for step in self.operands)]
            self.call.context.checks += substitute(context.checks, dict(zip((out, *tensors), values, strict=True)))
        return [ops.cast(sum_to(found[x], x.shape), x.dtype) if x in found and x in varying else None for x in tensors]

    def kept(self, result: Step) -> list[Step]:
        """The tensors that Paddle's own node would keep for the backward pass."""
        _, out, *tensors = result.names
        steps = dict(zip((out, *tensors), (result, *self.operands), strict=True))
        arguments = {**self._arguments(tensors), "out": out if self.position == self._row.result else None}
        named = [arguments[name] for name in self._row.keeps(arguments).split()]
        return [steps[x] for x in leaves(named) if isinstance(x, Value)]

    def is_faulty(self) -> bool:
        """Whether Paddle's kernel gives something other than the derivative for this call."""
        wanted = [name for name, at in self._positions().items() if self.operands[at].varies]
        return self._row.faulty(self._arguments([step.value for step in self.operands]), wanted)

    def forgotten(self) -> int | None:
        """The position of the operand that Paddle may take for ones."""
        if not self._row.forgets:
            return None
        need(faults.forgets() is not None, "Paddle's gradient of it could not be tried while its engine was busy")
        return self._positions().get(self._row.forgets) if faults.forgets() else None

    @property
    def _row(self) -> Derivative:
        return DERIVATIVES[self.call.node.op]

    def _positions(self) -> dict[str, int]:
        """Of the operands that are arguments themselves, and not in a list."""
        counter = itertools.count()
        places = {name: [next(counter) for _ in tensors_in(x)] for name, x in self.call.node.arguments.items()}
        return {name: places[name][0] for name, x in self.call.node.arguments.items() if isinstance(x, Var)}

    def _arguments(self, tensors: Sequence[Value]) -> dict[str, object]:
        remaining = iter(tensors)
        return self.lowering.arguments(self.call.node, lambda _: next(remaining))


def _as_computed(
    pulled: Sequence[Value | None], saved: Sequence[Value], tensors: Sequence[Value]
) -> list[Value | None]:
    """The gradients, with the `saved` values as the forward pass had them, whatever has become of its operands."""
    originals = substitute(saved, {x: snapshot(x) for x in tensors})
    new = iter(substitute([x for x in pulled if x is not None], dict(zip(saved, originals, strict=True))))
    return [None if x is None else next(new) for x in pulled]
