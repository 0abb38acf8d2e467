"""Loops that break the graph on every turn and hold no tensor op. The interpreter runs them many times faster."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from sot_executor.capture.bytecode.frame import Layout, unflatten
from sot_executor.capture.bytecode.loop_exits import loops_around
from sot_executor.capture.bytecode.program import Loop, Program
from sot_executor.capture.resume.real_frames import Action
from sot_executor.capture.resume.resumer import Resumer, SideExit
from sot_guards import TailCall

MOST_RUNS = 256  # by then the loop's paths with tensor ops, if it has any, are likely to have been translated
_WITH_OPS = "loops with tensor ops"  # in the history of the function's table

Layouts = tuple[Layout, ...]


def note_graph(resumer: Resumer, start: Layouts, end: Layouts) -> None:
    """A graph lies between these two places."""
    loops = resumer.table.history.setdefault(_WITH_OPS, set())
    loops.update((program, loop) for _, program, loop in _loops_around_both(start, end))


def counting(side_exit: SideExit, start: Layouts) -> SideExit:
    """For an exit that is reached with no graph since `start`."""
    loops = [loop for loop in _loops_around_both(start, side_exit.layouts) if loop[0] <= side_exit.keep]
    is_in_generator = any(layout.running for layout in side_exit.layouts)
    return _CountingExit(side_exit, loops) if loops and not is_in_generator else side_exit


def _loops_around_both(start: Layouts, end: Layouts) -> Iterator[tuple[int, Program, Loop]]:
    """Outermost first, each with the depth of its frame."""
    for depth, (before, after) in enumerate(zip(start, end, strict=False)):
        if (program := before.program) is not after.program:
            return
        first, last = (program.instrs[max(layout.pc - 1, 0)].offset for layout in (before, after))
        start_offsets = {first, program.instrs[before.pc].offset}  # an inner loop may exit to the outer one's head
        if not program.hidden:
            yield from ((depth, program, loop) for loop in loops_around(program, last).values() if start_offsets & loop)
        if first != last:
            return


class _CountingExit(SideExit):
    def __init__(self, plain: SideExit, loops: list[tuple[int, Program, Loop]]) -> None:
        super().__init__(plain.resumer, plain.layouts, plain.keep, plain.loop)
        self._loops, self._runs = loops, 0

    def resume(self, values: tuple[Any, ...]) -> Any:
        return self._run_loop(values, None) or super().resume(values)

    def step(self, values: tuple[Any, ...], function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        action = functools.partial(self._call, functools.partial(function, *args, **kwargs))
        return self._run_loop(values, action) or super().step(values, function, args, kwargs)

    def _run_loop(self, values: tuple[Any, ...], action: Action | None) -> TailCall | None:
        self._runs += 1
        if self._runs <= MOST_RUNS or self._plain_loop is None:
            return None
        depth, loop = self._plain_loop
        return self.resumer.run_later(unflatten(self.layouts, values), depth, action, loop)

    @functools.cached_property
    def _plain_loop(self) -> tuple[int, Loop] | None:
        with_ops = self.resumer.table.history.get(_WITH_OPS, ())
        return next(((depth, loop) for depth, program, loop in self._loops if (program, loop) not in with_ops), None)
