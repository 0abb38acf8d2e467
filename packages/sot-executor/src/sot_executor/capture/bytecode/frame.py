"""A frame, and its flat form: a layout that is a cache key, and values that are arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from sot_executor.capture.bytecode.program import Branch, Instr, Program

T = TypeVar("T")

NULL: Any = type("Null", (), {"__repr__": lambda _: "NULL"})()
"""An unbound slot, or CPython's NULL on the stack."""


class Running(NamedTuple, Generic[T]):
    """The extra state of a generator's frame while it runs."""

    generator: T  # the generator object that the program sees
    plan_cell: T  # see `real_frames.new_generator`
    handled: T  # the exception that the generator is handling, or None
    default: T  # what its caller gets when it ends; NULL to raise StopIteration


class Layout(NamedTuple):
    program: Program
    pc: int
    bound: tuple[bool, ...]
    stack: tuple[bool, ...]
    running: tuple[bool, ...] | None


@dataclass(eq=False, slots=True)
class Frame(Generic[T]):
    """It holds `Value`s while it is translated, and the objects themselves when it is resumed."""

    program: Program
    function: T
    slots: list[T]
    stack: list[T]
    pc: int = 0  # the next instruction
    running: Running[T] | None = None
    on_return: Callable[[T], None] | None = None  # is told the result, unless the translation ends first

    @property
    def current(self) -> Instr:
        """The instruction that is under way."""
        return self.program.instrs[max(self.pc - 1, 0)]

    def jump(self, offset: int) -> None:
        self.pc = self.program.index_at[offset]

    def pop_many(self, count: int) -> list[T]:
        start = len(self.stack) - count
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    def branch(self, branch: Branch, is_marker: bool) -> None:
        if branch.pops:
            self.stack.pop()
        if is_marker != branch.negate:
            for depth in branch.drops:
                del self.stack[-depth]
            self.jump(branch.target)

    def catch(self, error: T, wrap: Callable[[int], T]) -> bool:
        """Enter the handler that covers the current instruction, if there is one."""
        instr = self.current
        if instr.handler is None:
            return False
        del self.stack[instr.handler.depth :]
        if instr.handler.pushes_offset:
            self.stack.append(wrap(instr.offset // 2))
        self.stack.append(error)
        self.jump(instr.handler.target)
        return True

    def layout(self) -> Layout:
        running = self.running and presence(self.running)
        return Layout(self.program, self.pc, presence(self.slots), presence(self.stack), running)

    def values(self) -> list[T]:
        return [item for item in (self.function, *(self.running or ()), *self.slots, *self.stack) if item is not NULL]


def presence(items: Iterable[object]) -> tuple[bool, ...]:
    return tuple([item is not NULL for item in items])


def flatten(frames: Iterable[Frame[T]]) -> tuple[tuple[Layout, ...], list[T]]:
    """The top of the innermost stack comes last, so that a call's result can be appended."""
    frames = list(frames)
    return tuple(frame.layout() for frame in frames), [item for frame in frames for item in frame.values()]


def unflatten(layouts: Iterable[Layout], values: Iterable[T]) -> list[Frame[T]]:
    supply = iter(values)
    return [_build(layout, supply) for layout in layouts]


def _build(layout: Layout, supply: Iterator[T]) -> Frame[T]:
    def fill(present: Iterable[bool]) -> list[T]:
        return [next(supply) if is_present else NULL for is_present in present]

    function = next(supply)
    running = Running(*fill(layout.running)) if layout.running else None
    return Frame(layout.program, function, fill(layout.bound), fill(layout.stack), layout.pc, running)
