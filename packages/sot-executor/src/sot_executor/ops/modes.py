"""The modes of Paddle's engine. Setting one is a node, since it must stay in order with the ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle.base import core

from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.graph import Node

# `auto_cast` switches itself off on the CPU, and asking for its level takes as long as a small op.
_HAS_ACCELERATOR = bool(
    core.is_compiled_with_cuda() or core.is_compiled_with_xpu() or core.get_all_custom_device_type()
)


@dataclass(frozen=True, slots=True)
class Mode:
    op: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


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


def read(t: Trace, mode: Mode) -> Any:
    if mode.op not in t.tape.modes:
        t.tape.modes[mode.op] = t.specialise_literal(t.query(mode.get))
    return t.tape.modes[mode.op]


def write(t: Trace, mode: Mode, setting: Any) -> Value:
    if read(t, mode) != setting:
        t.outcome = t.run(mode.set, (const(setting),))
        t.tape.set_mode(
            Node(mode.op, mode.set, (setting,), stateful=True), affects_ops=mode is GRAD or _HAS_ACCELERATOR
        )
    return const(None)


def records_gradients(t: Trace) -> bool:
    return bool(read(t, GRAD))


def guard_for_op(t: Trace) -> None:
    """The dtypes and `stop_gradient` flags that were observed hold only in the same modes."""
    read(t, GRAD)
    if _HAS_ACCELERATOR and read(t, AMP_ATTRIBUTES["_amp_level"]) != core.AmpLevel.O0:
        for mode in MODES.values():
            read(t, mode)
