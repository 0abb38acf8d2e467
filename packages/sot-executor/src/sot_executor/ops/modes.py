"""The modes of Paddle's engine. Setting one is a node, since it must stay in order with the ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle.base import core

from sot_executor.graph import Node


@dataclass(frozen=True, slots=True)
class Mode:
    op: str
    get: Callable[[], Any]
    set: Callable[[Any], None]

    def node(self, setting: Any) -> Node:
        return Node(self.op, self.set, (setting,), stateful=True, arguments={"setting": setting})


def _amp_attribute(name: str) -> Mode:
    return Mode(
        f"set{name}",
        lambda: getattr(core._get_amp_attrs(), name),
        lambda value: setattr(core._get_amp_attrs(), name, value),
    )


GRAD = Mode("set_grad_enabled", core._has_grad, core._set_has_grad)
AMP_ATTRIBUTES = {name: _amp_attribute(name) for name in ("_amp_level", "_amp_dtype", "_use_promote")}
AMP_LISTS = Mode(
    "set_amp_lists",
    lambda: tuple(tuple(sorted(names)) for names in core._get_amp_op_list()),
    lambda lists: core._set_amp_op_list(*map(set, lists)),
)
MODES = {mode.op: mode for mode in (GRAD, AMP_LISTS, *AMP_ATTRIBUTES.values())}


def grad_enabled_after(node: Node, before: bool) -> bool:
    return node.arguments["setting"] is not False if node.op == GRAD.op else before
