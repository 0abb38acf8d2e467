"""The executor's instruction set: a few micro-ops, the same on every CPython.

Each CPython instruction becomes a short run of micro-ops. Between two runs the stack and the slots
are exactly CPython's, so the interpreter can take over there. Anything that may reach user code is
a call (`APPLY` or `CALL`), so a graph break is always "make this call for real, then go on".
"""

from __future__ import annotations

import dis
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

Loop: TypeAlias = frozenset[int]  # the offsets of its instructions


class Op(enum.IntEnum):
    CONST = enum.auto()
    NULL = enum.auto()
    POP = enum.auto()
    COPY = enum.auto()
    SWAP = enum.auto()
    SPREAD = enum.auto()  # replaces a tuple by its items, the first on top
    LOAD_SLOT = enum.auto()
    TAKE_SLOT = enum.auto()
    STORE_SLOT = enum.auto()
    DELETE_SLOT = enum.auto()
    MAKE_CELL = enum.auto()
    LOAD_CELL = enum.auto()
    STORE_CELL = enum.auto()
    DELETE_CELL = enum.auto()
    GLOBALS = enum.auto()
    LOAD_GLOBAL = enum.auto()
    STORE_GLOBAL = enum.auto()
    DELETE_GLOBAL = enum.auto()
    LOAD_NAME = enum.auto()  # these two are met only in the body of a class
    STORE_NAME = enum.auto()
    MAKE_FUNCTION = enum.auto()
    APPLY = enum.auto()
    CALL = enum.auto()
    CALL_SPREAD = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()
    RETURN = enum.auto()
    YIELD = enum.auto()
    RAISE = enum.auto()
    RERAISE = enum.auto()
    RAISE_HANDLED = enum.auto()
    ENTER_HANDLER = enum.auto()
    LEAVE_HANDLER = enum.auto()
    UNSUPPORTED = enum.auto()


class Literal(NamedTuple):
    value: Any


class Apply(NamedTuple):
    """Call `function`, remove `pops` items from the stack, and push the result."""

    function: Callable[..., Any]
    operands: tuple[int | Literal, ...]  # an int is a depth in the stack, where 1 is the top
    pops: int


class Branch(NamedTuple):
    """Jump if the top of the stack is `marker`, or with `negate`, if it is not."""

    marker: object
    target: int
    negate: bool = False
    pops: bool = True
    drops: tuple[int, ...] = ()  # depths to remove, one after the other, when the jump is taken


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_offset: bool


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Instr:
    op: Op
    arg: Any
    offset: int  # where the interpreter enters the CPython instruction that this belongs to
    first: bool  # whether it is the first micro-op of that instruction
    restartable: bool  # whether the frame can be handed over here: it is first, or follows an APPLY
    position: dis.Positions
    handler: Handler | None
    target: int | None  # the offset that it may jump to
    jumps_back: bool


class TryBlocks(NamedTuple):
    """Sets of indices into `Program.instrs`."""

    protected: frozenset[int] = frozenset()  # the body of any `try` or `with`
    catching: frozenset[int] = frozenset()  # the body of a `try` whose `except` may catch an interrupt or a MemoryError
    starts: frozenset[int] = frozenset()  # the first instruction of each such body
    ends: frozenset[int] = frozenset()  # and those that follow its last call or loop, on any path
    with_ends: frozenset[int] = frozenset()  # the same for the body of a `with`
    entering: frozenset[int] = frozenset()  # calls of `__enter__`
    cleanup: frozenset[int] = frozenset()  # handlers, `finally` clauses, and calls of `__exit__`


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Program:
    """A decoded code object. Jump targets are byte offsets, which `index_at` turns into indices."""

    code: CodeType  # a copy, so that caches keyed by programs let the original die
    instrs: list[Instr]
    index_at: dict[int, int]
    slot_names: tuple[str, ...]  # locals, cells and free variables, numbered as CPython does
    cell_slots: tuple[int, ...]  # the slots that get a new cell on entry
    free_count: int  # the last slots, which come from the closure
    exception_entries: list[Any]  # as `dis` gives them
    hidden: bool  # one of our polyfills: users never see its frame
    try_blocks: TryBlocks = field(default_factory=TryBlocks)
    polling_loops: set[int] = field(default_factory=set)  # the backward jumps of loops that wait for another thread
    long_loops: set[int] = field(default_factory=set)  # those of loops that have run for long with no tensor op
    data_loops: set[int] = field(default_factory=set)  # the first instructions of loops that a tensor's data steers
    loops: dict[int, Loop] | None = None  # see `loop_exits`
    assembled: dict[object, CodeType] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<program of {self.code.co_qualname}>"
