"""The loop that interprets frames until the call ends, or something stops it."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, TypeAlias

from sot_executor.base import reasons
from sot_executor.base.errors import asks_for_break
from sot_executor.base.reasons import Scope, StepFailed, Stop
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.trace import increments
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Thrown, Value, const
from sot_executor.capture.vm import generators, lifetimes, raising, sharing
from sot_executor.capture.vm.calls import call
from sot_executor.capture.vm.handlers import HANDLERS, Invoke, Leave, Propagate, Request
from sot_executor.capture.vm.plain_python import PlainPython
from sot_executor.capture.vm.repetition import Repetition
from sot_executor.capture.vm.safe_points import Interrupt, SafePoints
from sot_executor.capture.vm.steering import Steering
from sot_guards import interrupts

MAX_INSTRUCTIONS = 3_000_000
MAX_OPS = 50_000
MAX_DEPTH = 200
_CHECK_EVERY = 1024


@dataclass(frozen=True, slots=True)
class Returned:
    value: Value


@dataclass(frozen=True, slots=True)
class Raised:
    error: Value


@dataclass(frozen=True, slots=True)
class Stopped:
    """The frames are ready to go on: with `step`, once it has given its result."""

    stop: Stop
    step: Invoke | None = None
    error: BaseException | None = None  # what the step, or the executor, has already raised
    outcome: Any = NULL  # what the step has already given


@dataclass(frozen=True, slots=True)
class Interrupted:
    """The instruction that is under way is to raise `error`, which came from outside the program."""

    error: BaseException


Completion: TypeAlias = Returned | Raised | Stopped | Interrupted


class Machine:
    def __init__(self, t: Trace, deadline: float, unrolls_all: bool = True) -> None:
        self.t = t
        self._deadline = deadline
        self._count = 0
        self._finalisers = lifetimes.Finalisers(t)
        t.before_first_edit = self._finalisers.watch
        self._safe_points = SafePoints(t)
        self._loops = sharing.Loops(t)
        self._steering = Steering(t)
        self._plain_python = PlainPython(t)
        self._repetition = None if unrolls_all else Repetition(t)
        self._call: Invoke | None = None
        self._checkpoint: tuple[Frame[Value], int, list[Value]] | None = None

    def run(self, request: Request = None) -> Completion:
        """Never raises: whatever goes wrong, the frames are left where the interpreter can take over."""
        if stop := self._steering.begin():
            return Stopped(stop)
        pending = [request]  # handed over, so that an exception dies when its handler ends
        while True:
            try:
                try:
                    return self._interpret(pending.pop())
                except Thrown as thrown:
                    error, context = thrown.error, thrown.context
                raising.begin(self.t, error, context or raising.handled(self.t))
                pending = [Propagate(error)]
                del error, context
            except Stop as stop:
                return self._stopped(stop.with_traceback(None))
            except Interrupt as interrupt:
                return Interrupted(interrupt.error)
            except Exception as error:
                return self._crashed(error)
            except BaseException as error:  # from a trace function, say: the dispatcher holds back all others
                self._rewind()
                for frame in self.t.frames[-1:]:
                    frame.pc += 1
                return Interrupted(error)

    def _interpret(self, request: Request) -> Completion:
        t, frames = self.t, self.t.frames
        suspended, finalisers = t.suspended_in_handlers, self._finalisers.chains
        while True:
            if request is not None and (completion := self._serve(request)):
                return completion
            request = self._call = None
            frame, t.outcome = frames[-1], NULL
            instrs, has_handlers = frame.program.instrs, frame.program.exception_entries
            data_loops = frame.program.data_loops
            while request is None:
                instr = instrs[pc := frame.pc]
                if instr.restartable:
                    self._checkpoint = (frame, pc, frame.stack.copy())
                    self._count += 1
                    if not self._count % _CHECK_EVERY:
                        self._check_limits()
                    if suspended and generators.any_abandoned(t):
                        raise reasons.ABANDONED_GENERATOR()
                    if finalisers and instr.first and self._finalisers.any_dropped():
                        raise reasons.FINALISER()
                    if data_loops and pc in data_loops and self._count > 1:
                        raise reasons.DATA_LOOP()
                    if has_handlers:
                        self._safe_points.before_instruction(frame)
                frame.pc = pc + 1
                if instr.jumps_back:
                    self._before_jump_back(frame)
                request = HANDLERS[instr.op](t, frame, instr.arg)

    def _serve(self, request: Invoke | Leave | Propagate) -> Completion | None:
        t, frames = self.t, self.t.frames
        if type(request) is Invoke:
            self._call, t.outcome, tape = request, NULL, t.tape
            if len(frames) >= MAX_DEPTH:
                raise reasons.LIMIT(limit=f"{MAX_DEPTH} nested calls")
            if self._safe_points.requested_site is not None:
                self._safe_points.before_call()
            nodes, had_written = len(tape.nodes), tape.wrote_input
            result = call(t, request.callee, request.args, request.kwargs)
            if len(tape.nodes) > nodes and not tape.nodes[-1].stateful:
                self._safe_points.after_op(had_written)
            if not isinstance(result, Value):
                if interrupts.is_pending() and not (result.program.hidden or result.running):
                    self._safe_points.poll()
                frames.append(result)
                return None
            if id(request.callee.obj) in increments.OPERATORS.ids:
                increments.note_sum(t, request.callee.obj, request.args, result)
        elif type(request) is Leave:
            result = request.value
            self._steering.after_return()
        else:
            assert isinstance(request, Propagate)
            uncaught = raising.unwind(t, request.error)
            return Raised(uncaught) if uncaught else None
        if not frames:
            return Returned(result)
        frames[-1].stack.append(result)
        return None

    def _before_jump_back(self, frame: Frame[Value]) -> None:
        self._plain_python.note_turn(frame)
        if not frame.program.hidden:
            self._safe_points.poll()
            self._loops.before_jump_back(frame)
            self._steering.before_jump_back(frame)
            if self._repetition:
                self._repetition.before_jump_back(frame)

    def _check_limits(self) -> None:
        if self._count > MAX_INSTRUCTIONS:
            raise reasons.LIMIT(limit=f"{MAX_INSTRUCTIONS:,} instructions")
        if len(self.t.tape.nodes) > MAX_OPS:
            raise reasons.LIMIT(limit=f"{MAX_OPS:,} ops")
        if time.thread_time() > self._deadline:
            raise reasons.LIMIT(limit="time")
        self._plain_python.check(self._count)

    def _stopped(self, stop: Stop) -> Stopped:
        self._steering.after_stop()
        if stop.reason.scope is Scope.STEP or stop.reason is reasons.SHARED_QUEUE:
            if self._call is not None:
                return Stopped(stop, self._call, stop.error if isinstance(stop, StepFailed) else None)
            stop = reasons.UNSUPPORTED_CODE(what=f"this instruction: {stop}")
        self._rewind()
        return Stopped(stop)

    def _crashed(self, error: Exception) -> Stopped:
        t = self.t
        summary = f"{type(error).__name__}: {error}"
        if asks_for_break(error) and self._call is not None:
            return Stopped(reasons.MARKED_ERROR(error=summary), self._call, outcome=t.outcome)
        stop = reasons.INTERNAL_ERROR(error=summary)
        if self._call is not None and t.outcome is not NULL and t.frames:
            t.frames[-1].stack.append(const(t.outcome))  # the call has been made, and must not be made twice
        else:
            self._rewind()
        return Stopped(stop, error=error)

    def _rewind(self) -> None:
        """Back to the start of the instruction, which has changed nothing but its frame."""
        if self._checkpoint is not None and self.t.frames and self.t.frames[-1] is self._checkpoint[0]:
            frame = self.t.frames[-1]
            _, frame.pc, frame.stack = self._checkpoint
