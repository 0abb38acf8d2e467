"""Interpreter frames made from `Frame`s.

A resumed frame runs the rest of the function. A *shadow frame* has the function's name, line and locals, but only
makes one call, for the sake of code that looks at its callers.
"""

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
    loop_code,
    resume_code,
    shadow_code,
    traceback_code,
)
from sot_executor.capture.bytecode.frame import NULL, Frame, Layout, presence, unflatten
from sot_executor.capture.bytecode.program import Loop, Program
from sot_executor.capture.polyfills.iterators import EmulatedIterator, materialise

Action: TypeAlias = Callable[[], Any]


def rest_of(frame: Frame[Any], loop: Loop | None = None) -> Action:
    """Runs the frame from its `pc`: to its end or that of `loop`, or if it is a generator's, to its next yield."""
    _materialise_iterators(frame)
    if frame.running:
        generator, plan_cell, handled, default = frame.running
        plan_cell.cell_contents = generator_plan(frame, handled)
        return functools.partial(next, generator) if default is NULL else functools.partial(next, generator, default)
    place = (frame.program, frame.pc, presence(frame.slots), presence(frame.stack))
    code = _assembled(loop_code, *place, loop) if loop else _assembled(resume_code, *place)
    return _instantiate(code, frame.function, _carriers(*frame.slots, *frame.stack))


def under_shadow_frames(frames: Sequence[Frame[Any]], action: Action) -> Action:
    """Runs `action` as if the innermost of `frames` had called it."""
    for frame in reversed(frames):
        if not frame.program.hidden:
            code = _assembled(shadow_code, frame.program, max(frame.pc - 1, 0), presence(frame.slots))
            action = _instantiate(code, frame.function, _carriers(*frame.slots, action, ()))
    return action


class ShadowFrames:
    """`under_shadow_frames` for frames in their flat form, with all that depends only on the layouts done once."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._plans: list[tuple[CodeType, int, slice]] = []  # innermost first: where its function and its slots are
        for frame in reversed(unflatten(layouts, itertools.count())):
            if not frame.program.hidden:
                code = _assembled(shadow_code, frame.program, max(frame.pc - 1, 0), bound := presence(frame.slots))
                first = frame.function + 1 + sum(presence(frame.running or ()))
                self._plans.append((code, frame.function, slice(first, first + sum(bound))))

    def __len__(self) -> int:
        return len(self._plans)

    def above(self, action: Action, values: Sequence[Any]) -> Action:
        for code, function, slots in self._plans:
            action = _instantiate(code, values[function], map(CellType, (*values[slots], action, ())))
        return action


class CallSite:
    """`under_shadow_frames` for one `site`, assembled once. It suits any function that has the same code."""

    def __init__(self, function: FunctionType, program: Program, pc: int) -> None:
        self._code = _assembled(shadow_code, program, max(pc - 1, 0), presence(site(function, program, pc).slots))

    def call(self, function: FunctionType, callee: Callable[..., Any], *args: Any) -> Any:
        return _instantiate(self._code, function, map(CellType, (*(function.__closure__ or ()), callee, args)))()


def add_traceback(error: BaseException, frame: Frame[Any]) -> None:
    """Note that `error` reached `frame`, as the interpreter would have."""
    if not frame.program.hidden:
        code = _assembled(traceback_code, frame.program, max(frame.pc - 1, 0), presence(frame.slots))
        real = _instantiate(code, frame.function, _carriers(*frame.slots))().gi_frame
        BaseException.with_traceback(error, TracebackType(traceback_of(error), real, real.f_lasti, real.f_lineno))


def site(function: FunctionType, program: Program, pc: int) -> Frame[Any]:
    """A frame that is only a place in the source: it has no locals."""
    closure = function.__closure__ or ()
    return Frame(program, function, [*[NULL] * (len(program.slot_names) - len(closure)), *closure], [], pc)


def new_generator(function: FunctionType, program: Program, plan_cell: CellType) -> Generator[Any, Any, Any]:
    """The generator object that the program sees while the executor holds its frame.

    It has not started. If it outlives the translation, it reads from `plan_cell` where to go on, and with what values.
    """
    generator = _instantiate(_assembled(generator_code, program), function, [plan_cell])()
    generator.__name__, generator.__qualname__ = function.__name__, function.__qualname__
    return generator  # type: ignore[no-any-return]


def restore_generator(
    generator: Generator[Any, Any, Any], plan_cell: CellType, layout: Layout, handled: Any, *values: Any
) -> None:
    """Advance a generator from `new_generator` to where the executor left its frame."""
    [frame] = unflatten([layout], values)
    _materialise_iterators(frame)
    started = frame.pc > 0
    if started:
        frame.pc -= 1  # repeat the last yield, and discard its value, to leave the generator suspended there
        frame.stack.append(None)
    plan_cell.cell_contents = generator_plan(frame, handled)
    if started:
        next(generator)


def _materialise_iterators(frame: Frame[Any]) -> None:
    for values in () if frame.program.hidden else (frame.slots, frame.stack):
        values[:] = [materialise(value) if is_instance(value, EmulatedIterator) else value for value in values]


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
