"""The places where a translation raises an interrupt, and the splits that give a hit such a place within each `try`."""

from __future__ import annotations

import inspect
from contextlib import _GeneratorContextManager
from types import CodeType, FunctionType, GeneratorType, MethodType

from sot_executor.base import reasons
from sot_executor.capture.bytecode.decoder import decode
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.bytecode.program import Op
from sot_executor.capture.resume.interrupts import is_cleaning_up, site_of, take_due, take_requested_site
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm.locations import is_users
from sot_guards import interrupts


class Interrupt(Exception):
    """Ends the translation: the instruction that is under way raises `error`."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class SafePoints:
    def __init__(self, t: Trace) -> None:
        self._t = t
        self.requested_site = take_requested_site()
        self._best = (-1, 0)  # how well the op at `t.failure_site` is protected

    def poll(self, depth: int | None = None) -> None:
        """Clean-up in the first `depth` frames makes an interrupt wait."""
        if self.requested_site is None and (error := take_due(self._t.frames[:depth])) is not None:
            raise Interrupt(error)

    def before_call(self) -> None:
        if self.requested_site == site_of(self._t.frames) and (error := interrupts.take(0)) is not None:
            raise Interrupt(error)

    def after_op(self, had_written: bool) -> None:
        """Nobody knows which op a hit's graph was running when it failed, so we pick the one with the most handlers."""
        t = self._t
        frames = [frame for frame in t.frames if frame.pc - 1 in frame.program.try_blocks.protected]
        frames = [frame for frame in frames if is_users(frame.program.code)]
        catching = sum(frame.pc - 1 in frame.program.try_blocks.catching for frame in frames)
        is_better = not had_written and (catching, len(frames)) > self._best
        if is_better and not is_cleaning_up(t.frames):
            self._best = (catching, len(frames))
            t.failure_site, t.is_protected = site_of(t.frames), bool(frames)
        if frames:
            self.poll()

    def before_instruction(self, frame: Frame[Value]) -> None:
        """A graph that has written to an input cannot be given up, so it must not reach into or out of a `try`."""
        blocks = frame.program.try_blocks
        is_end = frame.pc in blocks.ends or (frame.pc in blocks.with_ends and self._may_suppress(frame))
        if is_end:
            self.poll(-1)  # the last call may have been an `__exit__`, but it is over
        if (is_end or frame.pc in blocks.starts) and self._t.tape.wrote_input and is_users(frame.program.code):
            raise reasons.HANDLER_AFTER_WRITE()

    def _may_suppress(self, frame: Frame[Value]) -> bool:
        """Whether the innermost `with` does anything about an exception but clean up."""
        assert frame.current.handler is not None
        end = frame.stack[frame.current.handler.depth - 1].obj
        if type(end) is not MethodType or type(end.__func__) is not FunctionType:
            return False
        if end.__func__ is not _GeneratorContextManager.__exit__:
            return _reads_exception(end.__func__.__code__)
        generator = end.__self__.gen  # type: ignore[attr-defined]
        for state in self._t.generators:
            if state.frame and (owner := state.owner()) and owner.obj is generator:
                return state.frame.pc - 1 in state.frame.program.try_blocks.catching
        return type(generator) is GeneratorType and is_users(generator.gi_code)


def _reads_exception(code: CodeType) -> bool:
    """For the code of an `__exit__`."""
    parameters = range(1, code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS))
    return any(instr.op is Op.LOAD_SLOT and instr.arg in parameters for instr in decode(code).instrs)
