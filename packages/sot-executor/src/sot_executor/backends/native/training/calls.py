"""A node's arguments, matched with its row in the table of derivatives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from sot_executor.backends.native.rules.context import Context, Lowered, View, need
from sot_executor.backends.native.rules.registry import DERIVATIVES, Gradients
from sot_executor.backends.native.training import faults
from sot_executor.graph import Node
from sot_executor.graph.ir import leaves
from sot_kernels import Value, ops, param
from sot_kernels.autodiff import Step, gradients, sum_to

if TYPE_CHECKING:
    from sot_executor.backends.native.training.builder import TrainingBuilder


@dataclass(frozen=True)
class Call:
    """One result of a node, as the table of derivatives sees it."""

    builder: TrainingBuilder
    context: Context
    node: Node
    position: int
    operands: Sequence[Step]

    def derivative(self, g: Value, out: Value, tensors: Sequence[Value]) -> Sequence[Value | None]:
        row, context = DERIVATIVES[self.node.op], dataclasses.replace(self.context, checks=[])
        seen = list(tensors)
        if (at := self.forgotten()) is not None and not self.operands[at].varies:
            seen[at] = ops.const(1, *seen[at].type)
        args, kwargs = self.builder.arguments(self.node, seen)
        varying = [x for x, step in zip(tensors, self.operands, strict=True) if step.varies]
        if row.formula is None:
            item = listed(self.builder.rules[self.node.op](context, args, kwargs))[self.position]
            pulled = gradients(item.read(tensors[0]) if isinstance(item, View) else item, g, varying)
            return list(map(dict(zip(varying, pulled, strict=True)).get, tensors))
        need(self.position == row.result)
        found = cast(Gradients, row.formula(context, (g, out, *args), kwargs))
        return [ops.cast(sum_to(found[x], x.shape), x.dtype) if x in found and x in varying else None for x in tensors]

    def kept(self, result: Step) -> list[Step]:
        _, out, *tensors = result.names
        steps = dict(zip((out, *tensors), (result, *self.operands), strict=True))
        arguments = {**self._named(tensors), "out": out}
        named = map(arguments.get, DERIVATIVES[self.node.op].keeps(arguments).split())
        return [steps[x] for x in leaves(tuple(named)) if isinstance(x, Value)]

    def is_sound(self) -> bool:
        if (test := faults.IS_SOUND.get(self.node.op)) is None:
            return True
        asked = [name for name, at in self._positions().items() if self.operands[at].varies]
        return test(self._named([step.value for step in self.operands]), asked)

    def forgotten(self) -> int | None:
        """The position of the operand that Paddle may take for ones."""
        if self.node.op not in faults.FORGOTTEN:
            return None
        need(faults.forgets() is not None)
        return self._positions().get(faults.FORGOTTEN[self.node.op]) if faults.forgets() else None

    def _positions(self) -> dict[str, int]:
        """Of the operands, by their names in the rule."""
        stand_ins = [param(*step.value.type) for step in self.operands]
        return {name: at for name, x in self._named(stand_ins).items() for at, y in enumerate(stand_ins) if x is y}

    def _named(self, tensors: Sequence[Value]) -> Mapping[str, object]:
        rule = self.builder.rules[self.node.op]
        return rule.bind(self.context, *self.builder.arguments(self.node, tensors)).arguments


def listed(lowered: Lowered) -> Sequence[Value | View]:
    return [lowered] if isinstance(lowered, (Value, View)) else lowered
