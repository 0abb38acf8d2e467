"""Generators whose frames the executor holds, and how they become real when a translation ends."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from types import GeneratorType

from sot_executor.capture.bytecode.program import Op
from sot_executor.capture.resume.frame import NULL, Frame, Running
from sot_executor.capture.resume.real_frames import fill_shell, new_shell
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const


@dataclass(eq=False, slots=True, weakref_slot=True)
class GeneratorState:
    """The `parts` of a generator. It does not keep the generator alive."""

    frame: Frame[Value] | None  # None once it has ended
    box: Value
    handled: Value
    owner: weakref.ref[Value]

    @property
    def is_delegating(self) -> bool:
        """Whether it is suspended in a `yield from`."""
        frame = self.frame
        return (
            frame is not None
            and frame.pc > 2
            and frame.program.instrs[frame.pc - 3].op is Op.SPREAD
            and (frame.program.instrs[frame.pc - 2].op is Op.BRANCH)
        )


def create(t: Trace, frame: Frame[Value]) -> Value:
    box = fields.new_cell(t, None)
    shell = t.make(new_shell, frame.function, const(frame.program), box)
    shell.parts = GeneratorState(frame, box, const(None), weakref.ref(shell))
    t.generators.add(shell.parts)
    return shell


def wake(t: Trace, shell: Value, default: Value = NULL) -> Frame[Value]:
    state: GeneratorState = shell.parts
    assert state.frame is not None
    if state in t.suspended_in_handlers:
        t.suspended_in_handlers.remove(state)
    state.frame.running = Running(shell, state.box, state.handled, default)
    return state.frame


def suspend(t: Trace, frame: Frame[Value]) -> None:
    assert frame.running is not None
    state: GeneratorState = frame.running.shell.parts
    state.handled, frame.running = frame.running.handled, None
    if frame.pc - 1 in frame.program.try_blocks.protected:  # so closing it would run some of its code
        t.suspended_in_handlers.append(state)


def finish(t: Trace, shell: Value) -> None:
    shell.parts.frame = None
    t.edit(shell, GeneratorType.close, shell)


def any_abandoned(t: Trace) -> bool:
    return any(state.owner() is None for state in t.suspended_in_handlers)


def make_real(t: Trace) -> list[Value]:
    """Give each suspended generator its real body. Dropping the result finalises the abandoned ones."""
    abandoned = []
    for state in list(t.generators):
        frame, shell = state.frame, state.owner()
        if frame is None or frame.running or (shell is None and state not in t.suspended_in_handlers):
            continue
        rest = (state.box, const(frame.layout()), state.handled, *frame.values())
        if shell is None:
            abandoned.append(t.make(new_shell, frame.function, const(frame.program), state.box))
            t.effect(fill_shell, abandoned[-1], *rest)
        else:
            t.edit(shell, fill_shell, shell, *rest)
    return abandoned
