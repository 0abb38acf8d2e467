"""The trampoline's Python half: one step in the interpreter, then on to the next translation."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from sot_executor.base.cpython import reraise, set_handled_exception, traceback_of
from sot_executor.capture.bytecode.assembler import frame_after_loop
from sot_executor.capture.bytecode.frame import NULL, Frame, Layout, flatten, unflatten
from sot_executor.capture.bytecode.program import Literal, Loop, Op
from sot_executor.capture.polyfills.opcodes import leaving_generator
from sot_executor.capture.resume.interrupts import is_cleaning_up, take_due
from sot_executor.capture.resume.real_frames import Action, ShadowFrames, add_traceback, rest_of, under_shadow_frames
from sot_guards import Dispatcher, OpcodeExecutorCache, Table, TailCall, Translation, interrupts

_FRAMES_THAT_ALWAYS_FIT = 8  # a dispatcher checks for room before it runs an entry
_FRAMES_FOR_A_STEP = 70  # of which 50 are lent to our own code by the dispatcher, and taken back for the step

# An entry keeps its inputs alive until it returns. So a step is made by a tail call to one of this cache's dispatchers,
# which never translate.
_untranslated = OpcodeExecutorCache(lambda _: Translation((), None))


@dataclass(frozen=True, slots=True)
class Resumer:
    """Continues the calls of one translated function. Each place to resume has a cache of its own."""

    cache: OpcodeExecutorCache
    table: Table
    options: object

    def dispatcher(self, layouts: tuple[Layout, ...]) -> Dispatcher:
        return self.cache.dispatcher(Continuation(self, layouts), self.table.child(layouts), self.options)

    def run(self, frames: list[Frame[Any]], keep: int, action: Action | None = None, loop: Loop | None = None) -> Any:
        """Interpret until only `keep` frames are left, and hand those back to the translator.

        `action` is the call that the innermost frame is waiting for, if it is waiting. With `loop`, the outermost of
        the other frames is handed back too, once it has left those offsets.
        """
        looping = (frames[keep].program, frames[keep].function) if loop else None
        while action or len(frames) > keep:
            action = action or functools.partial(interrupts.call, _next_action(frames, keep, loop))
            first = _first_that_fits(len(frames))
            call = under_shadow_frames(frames[first:], action)
            result, failed = _attempt(call, [frame for frame in frames if frame.running])
            action = call = None  # type: ignore[assignment]
            if failed:
                _drop_traceback_entries(result[0], 1 + sum(not frame.program.hidden for frame in frames[first:]))
                _unwind(frames, result.pop())
            elif looping and len(frames) == keep and (frame := frame_after_loop(*looping, result[0])):
                frames.append(frame)
                break
            elif frames:
                frames[-1].stack.append(result.pop())
            else:
                return result.pop()
        layouts, values = flatten(frames)
        return TailCall(self.dispatcher(layouts), tuple(values))

    def run_later(
        self, frames: list[Frame[Any]], keep: int, action: Action | None = None, loop: Loop | None = None
    ) -> TailCall:
        """As `run`, once the caller has let go of all that the frames do not hold."""
        return TailCall(_RUN, (self, frames, keep, action, loop))

    def throw(self, frames: list[Frame[Any]], keep: int, error: BaseException) -> Callable[[], Any]:
        """Raise `error` in the innermost frame. The rest is left to the result, to call outside any handler."""
        try:
            _unwind(frames, error)
        finally:
            del error  # or the traceback, and every tensor in its frames, would wait for the collector
        return functools.partial(self.run, frames, keep)


_RUN = _untranslated.dispatcher(Resumer.run, _untranslated.new_table("steps"), None)


def raise_later(error: BaseException) -> TailCall:
    """Raise it once the caller has returned. In the traceback, a frame that holds the error would close a cycle."""
    return TailCall(_RAISE, ([error],))


_RAISE = _untranslated.dispatcher(lambda errors: reraise(errors.pop()), _untranslated.new_table("steps"), None)


@dataclass(frozen=True, slots=True)
class Continuation:
    """The target of a dispatcher that resumes. Untranslated, it interprets the innermost frame."""

    resumer: Resumer
    layouts: tuple[Layout, ...]

    def __call__(self, *values: object) -> Any:
        return self.resumer.run_later(unflatten(self.layouts, values), len(self.layouts) - 1)


class SideExit:
    """Where a translation hands over a call that is not finished. It serves the first run and every hit.

    The outermost `keep` frames go on in a translation, and the interpreter finishes the others: see `Resumer.run`.
    """

    def __init__(self, resumer: Resumer, layouts: tuple[Layout, ...], keep: int, loop: Loop | None = None) -> None:
        self.resumer, self.layouts, self.keep, self.loop = resumer, layouts, keep, loop
        self._call = interrupts.call_shielded if is_cleaning_up(layouts) else interrupts.call

    @functools.cached_property
    def _here(self) -> Any:
        return self.resumer.dispatcher(self.layouts)

    @functools.cached_property
    def _shadow_frames(self) -> ShadowFrames:
        return ShadowFrames(self.layouts)

    @functools.cached_property
    def after_step(self) -> Any:
        *outer, inner = self.layouts
        return self.resumer.dispatcher((*outer, inner._replace(stack=(*inner.stack, True))))

    def resume(self, values: tuple[Any, ...]) -> Any:
        if self.keep == len(self.layouts):
            return TailCall(self._here, values)
        return self.resumer.run_later(unflatten(self.layouts, values), self.keep, loop=self.loop)

    def step(self, values: tuple[Any, ...], function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (interrupt := take_due(self.layouts)) is not None:  # the step may wait for ever
            return self.resumer.throw(unflatten(self.layouts, values), 0, interrupt)()
        action = functools.partial(self._call, functools.partial(function, *args, **kwargs))
        if self.keep == len(self.layouts) and not _first_that_fits(self.keep):
            return TailCall(_STEP_IN_PLACE, (self, values, action))
        return self.resumer.run_later(unflatten(self.layouts, values), self.keep, action)

    def step_in_place(self, values: tuple[Any, ...], action: Action) -> Any:
        """All the frames go on in a translation, so they can stay flat unless the step fails."""
        result, failed = _attempt(self._shadow_frames.above(action, values), [])
        if not failed:
            return TailCall(self.after_step, (*values, result.pop()))
        _drop_traceback_entries(result[0], 1 + len(self._shadow_frames))
        return self.resumer.throw(unflatten(self.layouts, values), self.keep, result.pop())()

    def frameless_step(
        self, values: tuple[Any, ...], function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """A step that never looks at its callers, and so needs no shadow frames unless it fails."""
        try:
            return TailCall(self.after_step, (*values, function(*args, **kwargs)))
        except BaseException as error:
            _drop_traceback_entries(error, 1)
            rest = self.resumer.throw(unflatten(self.layouts, values), self.keep, error)
        return rest()


_STEP_IN_PLACE = _untranslated.dispatcher(SideExit.step_in_place, _untranslated.new_table("steps"), None)


def _first_that_fits(count: int) -> int:
    """Translated frames do not count towards the recursion limit, so not all their shadow frames may fit."""
    if count <= _FRAMES_THAT_ALWAYS_FIT:
        return 0
    return min(count + _FRAMES_FOR_A_STEP - _room_for(count + _FRAMES_FOR_A_STEP), count)


def _room_for(frames: int) -> int:
    try:
        return frames and 1 + _room_for(frames - 1)
    except RecursionError:
        return 0


def _attempt(call: Action, generators: list[Frame[Any]]) -> tuple[list[Any], bool]:
    """The result or the error, in a list so that it can be handed on and not kept; and whether it is an error."""
    if generators:
        [outcome] = _inside(call, *generators)
        return outcome
    try:
        return [call()], False
    except BaseException as error:
        return [error], True


def _inside(call: Action, generator: Frame[Any], *inner: Frame[Any]) -> Iterator[tuple[list[Any], bool]]:
    """Each generator has its own `sys.exception()`. Being one, this holds that of `generator` during `call`."""
    assert generator.running is not None
    inherited = sys.exception()
    set_handled_exception(generator.running.handled)
    outcome = _attempt(call, list(inner))
    handled = sys.exception()
    if handled is inherited and handled is not generator.running.handled:
        handled = None
    generator.running = generator.running._replace(handled=handled)
    yield outcome


def _drop_traceback_entries(error: BaseException, count: int) -> None:
    traceback = traceback_of(error)
    for _ in range(count):
        traceback = traceback and traceback.tb_next
    BaseException.with_traceback(error, traceback)


def _unwind(frames: list[Frame[Any]], error: BaseException) -> None:
    """Pop frames until one catches `error`; raise it if none does."""
    try:
        while frames:
            frame = frames[-1]
            add_traceback(error, frame)
            if frame.catch(error, int):
                return
            if frames.pop().running:
                frame.running.generator.close()  # type: ignore[union-attr]
                error = leaving_generator(error)
        reraise(error)
    finally:
        del error


def _raise(error: BaseException) -> NoReturn:
    raise error


def _next_action(frames: list[Frame[Any]], keep: int, loop: Loop | None) -> Action:
    """The next call of the instruction that is under way; or else the rest of the frame, which is popped."""
    frame = frames[-1]
    stack = frame.stack
    while not (instr := frame.program.instrs[frame.pc]).first:
        frame.pc += 1
        match instr.op:
            case Op.APPLY:
                function, operands, pops = instr.arg
                args = [operand.value if isinstance(operand, Literal) else stack[-operand] for operand in operands]
                frame.pop_many(pops)
                return functools.partial(function, *args)
            case Op.RAISE:
                return functools.partial(_raise, stack.pop())
            case Op.BRANCH:
                frame.branch(instr.arg, stack[-1] is instr.arg.marker)
            case Op.SPREAD:
                stack.extend(reversed(stack.pop()))
            case Op.SWAP:
                frame.swap(instr.arg)
            case Op.NULL:
                stack.append(NULL)
            case Op.POP:
                stack.pop()
            case _:
                raise AssertionError(f"{instr.op.name} cannot follow a call within one instruction")
    return rest_of(frames.pop(), loop if len(frames) == keep else None)
