"""Reading and setting the modes of Paddle's engine, and guarding those that ops depend on."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.ops.modes import AMP_ATTRIBUTES, GRAD, MODES, Mode
from sot_executor.paddle_abi.flags import changed_flags

# `auto_cast` switches itself off on the CPU, and asking for its level takes as long as a small op.
_HAS_ACCELERATOR = bool(
    core.is_compiled_with_cuda() or core.is_compiled_with_xpu() or core.get_all_custom_device_type()
)
_FLAGS = "flags"  # no graph changes them


def read(t: Trace, mode: Mode) -> Any:
    if mode.op not in t.tape.modes:
        t.tape.modes[mode.op] = t.specialise_literal(t.query(mode.get))
    return t.tape.modes[mode.op]


def write(t: Trace, mode: Mode, setting: Any) -> Value:
    if read(t, mode) != setting:
        t.outcome = t.run(mode.set, (const(setting),))
        t.tape.set_mode(mode.node(setting), affects_ops=mode is GRAD or _HAS_ACCELERATOR)
    return const(None)


def guard_for_op(t: Trace) -> None:
    """What an op was observed to do holds only in the same modes, and with the same flags."""
    if _FLAGS not in t.tape.modes:
        t.tape.modes[_FLAGS] = t.specialise_literal(t.query(changed_flags))
    read(t, GRAD)
    if _HAS_ACCELERATOR and read(t, AMP_ATTRIBUTES["_amp_level"]) != core.AmpLevel.O0:
        for mode in MODES.values():
            read(t, mode)
