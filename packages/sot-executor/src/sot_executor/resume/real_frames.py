"""Interpreter frames made from `Frame`s: to finish one, or to stand in for one during a call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from types import CellType, CodeType, FunctionType, TracebackType
from typing import Any, TypeAlias

from sot_executor.bytecode.assembler import resume_code, stand_in_code
from sot_executor.bytecode.program import Program
from sot_executor.resume.frame import NULL, Frame, Layout, presence, unflatten

Action: TypeAlias = Callable[[], Any]


def rest_of(frame: Frame[Any], handled: BaseException | None = NULL) -> Action:
    """Runs the frame from its `pc`. A generator is given `handled`, and the action only creates it."""
    code = _assembled(resume_code, frame.program, frame.pc, presence(frame.slots), presence(frame.stack))
    return _instantiate(code, frame.function, (handled, *frame.slots, *frame.stack))


def beneath(frames: Sequence[Frame[Any]], action: Action) -> Action:
    """Runs `action` with a stand-in for each frame above it, for code that looks at its callers."""
    for frame in reversed(frames):
        if not frame.program.hidden:
            code = _assembled(stand_in_code, frame.program, max(frame.pc - 1, 0), presence(frame.slots))
            action = _instantiate(code, frame.function, (*frame.slots, action, ()))
    return action


def add_traceback(error: BaseException, frame: Frame[Any]) -> None:
    """Note that `error` reached `frame`, as the interpreter would have."""
    if not frame.program.hidden:
        real = beneath([frame], sys._getframe)()
        BaseException.with_traceback(error, TracebackType(error.__traceback__, real, real.f_lasti, real.f_lineno))


def site(function: FunctionType, program: Program, pc: int) -> Frame[Any]:
    """A frame that is only a place in the source: it has no locals."""
    closure = function.__closure__ or ()
    return Frame(program, function, [*[NULL] * (len(program.slot_names) - len(closure)), *closure], [], pc)


def new_shell(function: FunctionType, box: list[Generator[Any, Any, Any]]) -> Generator[Any, Any, Any]:
    """The object that stands for a generator whose frame the executor holds.

    If it outlives the translation, the real rest of the generator is put in `box`.
    """

    def shell() -> Generator[Any, Any, Any]:
        return (yield from box.pop())

    generator = shell()
    generator.__name__, generator.__qualname__ = function.__name__, function.__qualname__  # type: ignore[attr-defined]
    return generator


def fill_shell(shell: Generator[Any, Any, Any], box: list[Any], layout: Layout, handled: Any, *values: Any) -> None:
    """Give a shell its real body, stopped where the executor left it."""
    [frame] = unflatten([layout], values)
    started = frame.pc > 0
    if started:
        frame.pc -= 1  # back to the yield, which is made once more, to nobody
        frame.stack.append(None)
    box.append(rest_of(frame, handled)())
    if started:
        next(shell)


def _assembled(assemble: Callable[..., CodeType], program: Program, *shape: object) -> CodeType:
    key = (assemble, *shape)
    if key not in program.assembled:
        program.assembled[key] = assemble(program, *shape)
    return program.assembled[key]


def _instantiate(code: CodeType, original: FunctionType, values: Iterable[object]) -> Action:
    carriers = [CellType(value) for value in values if value is not NULL]
    function = FunctionType(code, original.__globals__, None, None, (*(original.__closure__ or ()), *carriers))
    # A partial adds no frame of its own.
    return functools.partial(function, None) if code.co_argcount else function
