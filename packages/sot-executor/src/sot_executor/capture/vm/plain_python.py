"""Long stretches with no tensor op. Following them gains nothing, at hundreds of times the interpreter's cost."""

from __future__ import annotations

from collections import Counter

from sot_executor.base import reasons
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.bytecode.loop_exits import loops_around
from sot_executor.capture.bytecode.program import Loop, Program
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value

# Both leave room for a walk over a large model's parameters, which a hit replaces by cheaper guards.
MOST_TURNS = 2048  # of one loop
MOST_INSTRUCTIONS = 200_000


class PlainPython:
    def __init__(self, t: Trace) -> None:
        self._t = t
        self._ops = self._start = 0  # the lengths of the tape and of the translation when the stretch began
        self._turns: Counter[tuple[int, Program, int]] = Counter()  # by the frame's depth and the jump's index

    def note_turn(self, frame: Frame[Value]) -> None:
        self._turns[len(self._t.frames) - 1, frame.program, frame.pc - 1] += 1

    def check(self, instructions: int) -> None:
        """Called now and then. It leaves the outermost loop or recursion of a long stretch to the interpreter."""
        t = self._t
        if len(t.tape.nodes) != self._ops or t.options.fullgraph:
            self._ops, self._start = len(t.tape.nodes), instructions
            self._turns.clear()
            return
        long_loops = [
            (program, index)
            for (_, program, index), turns in self._turns.items()
            if turns >= MOST_TURNS or (turns > 1 and index in program.long_loops)
        ]
        if (long_loops or instructions - self._start > MOST_INSTRUCTIONS) and (stop := self._stop()):
            for program, index in long_loops:
                # Later translations need not find out again. But they should see if a loop around it is plain too.
                if not program.hidden and len(self._turns) == len(long_loops):
                    program.long_loops.add(index)
            raise stop

    def _stop(self) -> reasons.Stop | None:
        frames = self._t.frames
        loops = ((depth, loop) for depth, frame in enumerate(frames) if (loop := self._loop_around(depth, frame)))
        depth, loop = next(loops, (len(frames) - 1, None))
        program = frames[depth].program
        outermost = next(at for at, frame in enumerate(frames) if frame.program is program)
        if outermost < depth and not program.hidden:
            return reasons.LeftToRun(reasons.PLAIN_PYTHON(what="recursion"), outermost, None)
        if loop is None:
            return None
        while program.hidden and depth and frames[depth - 1].program.hidden:  # all of a built-in function
            depth -= 1
        return reasons.LeftToRun(reasons.PLAIN_PYTHON(what="loop"), depth, None if program.hidden else loop)

    def _loop_around(self, depth: int, frame: Frame[Value]) -> Loop | None:
        """The frame's outermost loop that is under way, and has turned during this stretch."""
        program = frame.program
        turned = {program.instrs[index].target for at, each, index in self._turns if at == depth and each is program}
        loops = loops_around(program, frame.current.offset)
        return next((loop for head, loop in loops.items() if head in turned), None)
