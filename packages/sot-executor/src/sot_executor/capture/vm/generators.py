"""Generators whose frames the executor holds, and how they become real when a translation ends."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from types import GeneratorType

from sot_executor.capture.bytecode.frame import NULL, Frame, Running
from sot_executor.capture.bytecode.program import Op
from sot_executor.capture.resume.real_frames import new_generator, restore_generator
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const


@dataclass(eq=False, slots=True, weakref_slot=True)
class GeneratorState:
    """The `parts` of a generator. It does not keep the generator alive."""

    frame: Frame[Value] | None  # None once it has ended
    plan_cell: Value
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
    plan_cell = fields.new_cell(t, None)
    generator = t.make(new_generator, frame.function, const(frame.program), plan_cell)
    generator.parts = GeneratorState(frame, plan_cell, const(None), weakref.ref(generator))
    t.generators.add(generator.parts)
    return generator


def wake(t: Trace, generator: Value, default: Value = NULL) -> Frame[Value]:
    state: GeneratorState = generator.parts
    assert state.frame is not None
    if state in t.suspended_in_handlers:
        t.suspended_in_handlers.remove(state)
    state.frame.running = Running(generator, state.plan_cell, state.handled, default)
    return state.frame


def suspend(t: Trace, frame: Frame[Value]) -> None:
    assert frame.running is not None
    state: GeneratorState = frame.running.generator.parts
    state.handled, frame.running = frame.running.handled, None
    if frame.pc - 1 in frame.program.try_blocks.protected:  # so closing it would run some of its code
        t.suspended_in_handlers.append(state)


def finish(t: Trace, generator: Value) -> None:
    generator.parts.frame = None
    t.edit(generator, GeneratorType.close, generator)


def any_abandoned(t: Trace) -> bool:
    return any(state.owner() is None for state in t.suspended_in_handlers)


def make_real(t: Trace) -> list[Value]:
    """Move each suspended frame into its generator object. Dropping the result finalises the abandoned ones."""
    abandoned = []
    states: list[GeneratorState] = list(t.generators)
    for state in states:
        frame, generator = state.frame, state.owner()
        if frame is None or frame.running or (generator is None and state not in t.suspended_in_handlers):
            continue
        rest = (state.plan_cell, const(frame.layout()), state.handled, *frame.values())
        if generator is None:
            abandoned.append(t.make(new_generator, frame.function, const(frame.program), state.plan_cell))
            t.effect(restore_generator, abandoned[-1], *rest)
        else:
            t.edit(generator, restore_generator, generator, *rest)
    return abandoned
