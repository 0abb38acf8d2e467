"""Interpreter frames made from `Frame`s: to finish one, or to stand in for one during a call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from types import CellType, CodeType, FunctionType, TracebackType
from typing import Any, TypeAlias

from sot_executor.base.cpython import is_instance, traceback_of
from sot_executor.capture.bytecode.assembler import (
    generator_code,
    generator_plan,
    resume_code,
    stand_in_code,
    still_code,
)
from sot_executor.capture.bytecode.program import Program
from sot_executor.capture.polyfills.iterators import Advancing, become_real
from sot_executor.capture.resume.frame import NULL, Frame, Layout, presence, unflatten

Action: TypeAlias = Callable[[], Any]


def rest_of(frame: Frame[Any]) -> Action:
    """Runs the frame from its `pc`: to its end, or if it is a generator's, to its next yield."""
    _remove_look_alikes(frame)
    if frame.running:
        shell, box, handled, default = frame.running
        box.cell_contents = generator_plan(frame, handled)
        return functools.partial(next, shell) if default is NULL else functools.partial(next, shell, default)
    code = _assembled(resume_code, frame.program, frame.pc, presence(frame.slots), presence(frame.stack))
    return _instantiate(code, frame.function, _carriers(*frame.slots, *frame.stack))


def beneath(frames: Sequence[Frame[Any]], action: Action) -> Action:
    """Runs `action` with a stand-in for each frame above it, for code that looks at its callers."""
    for frame in reversed(frames):
        if not frame.program.hidden:
            code = _assembled(stand_in_code, frame.program, max(frame.pc - 1, 0), presence(frame.slots))
            action = _instantiate(code, frame.function, _carriers(*frame.slots, action, ()))
    return action


class StandIns:
    """`beneath` for frames in their flat form, with all that depends only on the layouts done once."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._plans: list[tuple[CodeType, int, slice]] = []  # innermost first: where its function and its slots are
        for frame in reversed(unflatten(layouts, itertools.count())):
            if not frame.program.hidden:
                code = _assembled(stand_in_code, frame.program, max(frame.pc - 1, 0), bound := presence(frame.slots))
                first = frame.function + 1 + sum(presence(frame.running or ()))
                self._plans.append((code, frame.function, slice(first, first + sum(bound))))

    def __len__(self) -> int:
        return len(self._plans)

    def above(self, action: Action, values: Sequence[Any]) -> Action:
        for code, function, slots in self._plans:
            action = _instantiate(code, values[function], map(CellType, (*values[slots], action, ())))
        return action


class CallSite:
    """`beneath` for one `site`, with its code assembled once. It suits any function that has the same code."""

    def __init__(self, function: FunctionType, program: Program, pc: int) -> None:
        self._code = _assembled(stand_in_code, program, max(pc - 1, 0), presence(site(function, program, pc).slots))

    def call(self, function: FunctionType, callee: Callable[..., Any], *args: Any) -> Any:
        return _instantiate(self._code, function, map(CellType, (*(function.__closure__ or ()), callee, args)))()


def add_traceback(error: BaseException, frame: Frame[Any]) -> None:
    """Note that `error` reached `frame`, as the interpreter would have."""
    if not frame.program.hidden:
        code = _assembled(still_code, frame.program, max(frame.pc - 1, 0), presence(frame.slots))
        real = _instantiate(code, frame.function, _carriers(*frame.slots))().gi_frame
        BaseException.with_traceback(error, TracebackType(traceback_of(error), real, real.f_lasti, real.f_lineno))


def site(function: FunctionType, program: Program, pc: int) -> Frame[Any]:
    """A frame that is only a place in the source: it has no locals."""
    closure = function.__closure__ or ()
    return Frame(program, function, [*[NULL] * (len(program.slot_names) - len(closure)), *closure], [], pc)


def new_shell(function: FunctionType, program: Program, box: CellType) -> Generator[Any, Any, Any]:
    """The object that stands for a generator whose frame the executor holds.

    It has all of the generator's code, and has not started. If it outlives the translation, `box` tells it where to.
    """
    shell = _instantiate(_assembled(generator_code, program), function, [box])()
    shell.__name__, shell.__qualname__ = function.__name__, function.__qualname__
    return shell  # type: ignore[no-any-return]


def fill_shell(shell: Generator[Any, Any, Any], box: CellType, layout: Layout, handled: Any, *values: Any) -> None:
    """Bring a shell to where the executor left its frame."""
    [frame] = unflatten([layout], values)
    _remove_look_alikes(frame)
    started = frame.pc > 0
    if started:
        frame.pc -= 1  # back to the yield, which is made once more, to nobody
        frame.stack.append(None)
    box.cell_contents = generator_plan(frame, handled)
    if started:
        next(shell)


def _remove_look_alikes(frame: Frame[Any]) -> None:
    for values in () if frame.program.hidden else (frame.slots, frame.stack):
        values[:] = [become_real(value) if is_instance(value, Advancing) else value for value in values]


def _assembled(assemble: Callable[..., CodeType], program: Program, *shape: object) -> CodeType:
    key = (assemble, *shape)
    if key not in program.assembled:
        program.assembled[key] = assemble(program, *shape)
    return program.assembled[key]


def _carriers(*values: object) -> list[CellType]:
    return [CellType(value) for value in values if value is not NULL]


def _instantiate(code: CodeType, original: FunctionType, carriers: Iterable[CellType]) -> Action:
    function = FunctionType(code, original.__globals__, None, None, (*(original.__closure__ or ()), *carriers))
    # A partial adds no frame of its own.
    return functools.partial(function, None) if code.co_argcount else function
