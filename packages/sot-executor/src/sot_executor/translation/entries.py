"""Turning the end of a trace into a cache entry, and into the rest of the call that was traced."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from sot_executor.base import reasons
from sot_executor.base.cpython import rechain, reraise, set_handled_exception
from sot_executor.base.errors import GraphBreakError, InternalError
from sot_executor.base.reasons import Scope
from sot_executor.capture import probes
from sot_executor.capture.bytecode.frame import NULL, Frame, Layout, flatten, unflatten
from sot_executor.capture.models.recomputation import RECOMPUTED, with_function_translated
from sot_executor.capture.resume.resumer import Resumer, SideExit, raise_later
from sot_executor.capture.trace import propagation
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm import emulated_iterators, generators, raising
from sot_executor.capture.vm.handlers import Invoke
from sot_executor.capture.vm.locations import user_location
from sot_executor.capture.vm.machine import Completion, Interrupted, Raised, Returned, Stopped
from sot_executor.reporting import events
from sot_executor.reporting.reporter import GUARDS, Reporter
from sot_executor.translation import plain_loops
from sot_executor.translation.emit import Emitter
from sot_executor.translation.fast_steps import with_fast_path
from sot_guards import CustomCode, Translation, interrupts

GAVE_UP = "gave up"  # in a table's history: calls like the last one run whole in the interpreter


class _Abort(BaseException):
    """Unwinds the user's frames, running their clean-up, where `except Exception` must not interfere."""


class EntryBuilder:
    def __init__(self, t: Trace, resumer: Resumer, history: dict[Any, Any], start: tuple[Layout, ...] = ()) -> None:
        """`start` is where the translation resumed, if it did."""
        self.t, self.resumer, self.history, self._start = t, resumer, history, start
        self.reporter = Reporter(t.settings, t.options)
        self._abandoned: list[object] = []  # generators whose clean-up runs as soon as this is dropped
        self._take_frames()
        self._in_mid_instruction = False

    def _take_frames(self) -> None:
        self.layouts, self.values = flatten(self.t.frames)
        self.objects = tuple(value.obj for value in self.values)

    def _with_real_iterators(self, completion: Completion) -> Completion:
        """Materialise the emulated iterators that a step or the caller is about to get."""
        t = self.t
        if isinstance(completion, Returned):
            return Returned(*emulated_iterators.replace(t, [completion.value]))
        if not isinstance(completion, Stopped) or (step := completion.step) is None:
            return completion
        args = emulated_iterators.replace(t, step.args)
        kwargs = dict(zip(step.kwargs, emulated_iterators.replace(t, step.kwargs.values()), strict=True))
        self._take_frames()
        return dataclasses.replace(completion, step=Invoke(step.callee, args, kwargs))

    def of(self, completion: Completion) -> Translation:
        t = self.t
        has_step = isinstance(completion, Stopped) and completion.step is not None
        self._in_mid_instruction = has_step or isinstance(completion, Interrupted)
        try:
            completion = self._with_real_iterators(completion)
            self._abandoned += [generator.obj for generator in generators.make_real(t)]
            if isinstance(completion, Stopped) and completion.step and completion.error is not None:
                rechain(completion.error, t.outer_handled.obj, raising.handled_object(t))
            if t.handled is not t.outer_handled:
                t.effect(set_handled_exception, t.handled)
            if isinstance(completion, Interrupted):
                return Translation((), None, self._throwing(completion.error), cacheable=False)
            if isinstance(completion, Returned):
                return self._returned(completion.value)
            return self._raised(completion.error) if isinstance(completion, Raised) else self._stopped(completion)
        except (GraphBreakError, InternalError, Warning) as error:
            return Translation(
                (), None, functools.partial(_abort, self.resumer, self._real_frames(), error), cacheable=False
            )

    def _returned(self, value: Value) -> Translation:
        result = value.obj
        self.t.tape.is_recomputed = RECOMPUTED in self.history
        return self._entry(lambda: result, [value], lambda emitter: f"return {emitter.name(value)}")

    def _raised(self, error: Value) -> Translation:
        def last_line(emitter: Emitter) -> str:
            return f"return {emitter.script.constant(raise_later, 'raise_later')}({emitter.name(error)})"

        return self._entry(functools.partial(raise_later, error.obj), [error], last_line)

    def _stopped(self, completion: Stopped) -> Translation:
        stop, step, error = completion.stop, completion.step, completion.error
        where = user_location(self.t.frames)
        if stop.reason is reasons.FAILING_OP:
            assert error is not None
            error.with_traceback(None)
            # An error in the data says nothing about later calls, so only a second one is cached as a break.
            first = where not in self.history
            self.history[where] = True
            if first or self.t.options.fullgraph or not self.layouts:
                return Translation((), None, self._throwing(error), cacheable=False)
        forbidden = probes.forbid(stop.reason.scope, [frame.function.obj.__code__ for frame in self.t.frames])
        self.reporter.stop(stop if self.layouts else _at_the_root(stop), where, error, forbidden)
        if not self.layouts:
            return Translation(self.t.guards(), None)
        side_exit = self._side_exit(stop)
        if step is not None and stop.reason is reasons.RECOMPUTE:
            step = with_function_translated(self.t, step, self.resumer)
        if step is not None:
            return self._with_step(side_exit, with_fast_path(self.t, stop.reason, step), completion)
        finish = functools.partial(side_exit.resume, self.objects)
        if stop.reason.scope is Scope.CALL:
            self.history[GAVE_UP] = stop.reason is not reasons.ZERO_SIZE
            return Translation(self.t.guards(), None, finish, interrupt=self._thrower())
        return self._entry(
            finish,
            self.values,
            lambda e: f"return {e.script.constant(side_exit.resume, 'resume')}({e.names(self.values)})",
        )

    def _with_step(self, side_exit: SideExit, step: Invoke, completion: Stopped) -> Translation:
        frameless = completion.stop.reason.frameless and side_exit.keep == len(self.layouts)
        take_step = side_exit.frameless_step if frameless else side_exit.step
        if side_exit.keep == len(self.layouts):
            propagation.after_step(self.t, self.values, completion.stop, side_exit.after_step.table.history)
        if completion.error is not None:
            finish = self._throwing(completion.error)
        elif completion.outcome is not NULL:
            finish = functools.partial(take_step, self.objects, lambda result: result, [completion.outcome], {})
        else:
            kwargs = {name: value.obj for name, value in step.kwargs.items()}
            finish = functools.partial(take_step, self.objects, step.callee.obj, [arg.obj for arg in step.args], kwargs)

        def last_line(e: Emitter) -> str:
            named = ", ".join(f"{e.script.constant(name)}: {e.name(value)}" for name, value in step.kwargs.items())
            arguments = [e.names(self.values), e.name(step.callee), e.names(step.args), f"{{{named}}}"]
            return f"return {e.script.call(e.script.constant(take_step, 'step'), arguments, {})}"

        return self._entry(finish, [*self.values, step.callee, *step.args, *step.kwargs.values()], last_line)

    def _side_exit(self, stop: reasons.Stop) -> SideExit:
        """Decides how many frames go on in a translation. A running generator is interpreted up to its next yield."""
        frames = self.t.frames
        visible = [depth for depth, frame in enumerate(frames) if not frame.program.hidden]
        keep = {Scope.CALL: 0, Scope.FRAME: visible[-1] if visible else 0}.get(stop.reason.scope, len(frames))
        loop = None
        if isinstance(stop, reasons.LeftToRun):
            keep, loop = stop.depth, stop.loop
        running = next((depth for depth, frame in enumerate(frames[: keep + 1]) if frame.running), None)
        if running is not None:
            keep, loop = running, None
        side_exit = SideExit(self.resumer, self.layouts, keep, loop)
        if stop.reason is not reasons.RECOMPUTE and all(node.stateful for node in self.t.tape.nodes):
            return plain_loops.counting(side_exit, self._start)
        plain_loops.note_graph(self.resumer, self._start, self.layouts)
        return side_exit

    def _entry(
        self, finish: Callable[[], Any], needed: list[Value], last_line: Callable[[Emitter], str]
    ) -> Translation:
        if interrupts.is_pending():  # the dispatcher may have made the table for this call alone
            return Translation((), None, finish, cacheable=False)
        code: CustomCode | None = None
        try:
            emitter = Emitter(self.t, self.reporter, needed)
            code = emitter.finish(last_line(emitter))
        except (GraphBreakError, InternalError, Warning):
            raise
        except Exception as error:
            stop = reasons.INTERNAL_ERROR(error=f"{type(error).__name__}: {error}")
            self.reporter.stop(stop, user_location(self.t.frames), cause=error)
        guards = self.t.guards()
        self.reporter.tell(events.Guarded(guards))
        if self.t.settings.log_level >= GUARDS:
            self.reporter.log(GUARDS, "guards:\n    %s", "\n    ".join(map(str, guards)))
        return Translation(guards, code, finish, interrupt=self._thrower())

    def _real_frames(self) -> list[Frame[Any]]:
        """The frames, each with the instruction that is to raise under way."""
        frames = unflatten(self.layouts, self.objects)
        if frames and not self._in_mid_instruction:
            frames[-1].pc += 1
        return frames

    def _thrower(self) -> Callable[[BaseException], Callable[[], Any]]:
        return functools.partial(_throwing_into, self.resumer, self._real_frames())

    def _throwing(self, error: BaseException) -> Callable[[], Any]:
        return self._thrower()(error)


def _throwing_into(resumer: Resumer, frames: list[Frame[Any]], error: BaseException) -> Callable[[], Any]:
    errors = [error]
    return lambda: resumer.throw(frames, 0, errors.pop())()  # noqa: PLW0108 - it must not throw yet


def _at_the_root(stop: reasons.Stop) -> reasons.Stop:
    """Before the first frame is entered there is nothing to resume, so a graph break is a fallback."""
    return reasons.UNSUPPORTED_CODE(what=f"this callable: {stop}") if stop.reason.scope is Scope.STEP else stop


def _abort(resumer: Resumer, frames: list[Frame[Any]], error: BaseException) -> NoReturn:
    with contextlib.suppress(_Abort):
        resumer.throw(frames, 0, _Abort())()
    reraise(error.with_traceback(None))
