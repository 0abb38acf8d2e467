"""The steps of a scheduled program. They nest, and say all that the code generator needs to know."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

from sot_kernels.ir.sizes import Dim, Shape, Size, dim
from sot_kernels.loops.steps import Buffer, Instr, Loop, Lowered
from sot_kernels.schedule.instructions import Instruction


@dataclass(frozen=True)
class Gemm:
    """A panel of columns at a time, and a K block of that: register tiles go down all the rows."""

    panel: int
    k_block: int = 0  # 0 stands for the whole depth
    packs: bool = False  # each K block of a panel is copied to the scratch "packed"
    dot_columns: int = 0  # the last columns, which are too few for a vector, and are summed along the depth
    skips_zeros: Literal["left", "right"] | None = None  # the operand that is searched for rows of zeros
    prefetches: Literal["operands", "later steps"] | None = None
    stores_directly: bool = False  # there is no epilogue, so tiles write the result themselves
    accumulates: bool = False  # and they add to what it holds


@dataclass(frozen=True)
class Paired:
    """Winograd's inner product. A K block of rows is scaled into the scratch "rows", and each panel into "panel"."""

    row_block: int
    column_block: int  # whose sums wait in the scratch "sums" for the next K block
    k_block: int
    pitch: int  # of the scaled rows


@dataclass(frozen=True)
class Streamed:
    """For few rows: the right operand is read once, in the order of memory, and added to the scratch "sums"."""

    capacity: int  # of the scratch, in elements


@dataclass(frozen=True)
class Dots:
    """For few rows and a transposed right operand: lanes run along the depth, in which both operands are dense."""

    capacity: int  # of the scratch "sums", in elements


@dataclass(frozen=True)
class KeyTiles:
    """For few rows and a key-value cache, with no epilogue. A second store copies the cache as it is read."""

    sums_keys: bool  # the keys are the depth and not the columns. Each part then has a result, after the one before.
    heads: tuple[int, ...]  # the axes that lie between one key and the next
    parts: int  # of the keys, for threads to divide
    least_streamed: int  # bytes: a smaller copy may stay in the processor's cache until its next use


@dataclass(frozen=True)
class Stencil:
    """For filters that read one channel each: some rows or whole planes of sums wait in the scratch "sums"."""

    tile_rows: int
    capacity: int  # the sums that wait for the epilogue, unless one tile's rows are more


@dataclass(frozen=True)
class Indirect:
    """For channels last: the scratch "table" has the address of each tap of a block of windows."""

    tile_rows: int  # or one fewer
    row_block: int
    taps: int  # of a K block
    channels: int  # of a K block. With several taps, these are all of them.
    stores_directly: bool = False  # tiles write the result themselves, and a few rows more
    accumulates: bool = False  # and they add to what it holds


@dataclass(frozen=True)
class Depthwise:
    """For channels last: strips of windows are summed in registers, and a block of them waits in the scratch "sums"."""

    strip: int
    block: int


@dataclass(frozen=True)
class Packed:
    """For a packed right operand. With several K blocks, the sums of some rows wait in the scratch "sums"."""

    instruction: Instruction
    k_block: int
    widens: bool = False  # for many rows, each K block of a panel is decoded into the scratch "widened"
    rounds_for: Instruction | None = None  # the result is stored as the activations of this instruction


@dataclass(frozen=True, kw_only=True)
class Product(Loop):
    """A loop with a "dot", whose last two axes are the rows and the columns. The rest of its body is the epilogue."""

    schedule: Gemm | Paired | Streamed | Dots | KeyTiles | Stencil | Indirect | Depthwise | Packed
    scratch: tuple[tuple[str, Buffer], ...] = ()
    is_outlined: bool = False  # its epilogue and its packing are functions that products of other sizes share

    @property
    def product(self) -> Instr:
        assert self.dot is not None
        return self.dot

    @cached_property
    def writes(self) -> set[Buffer]:
        return {*(s.access.buffer for s in self.stores if s.access.buffer), *(buffer for _, buffer in self.scratch)}


@dataclass(frozen=True)
class Let:
    """Names a size that is no polynomial, for the steps after it."""

    name: Dim
    function: str  # a key of `SIZE_FUNCTIONS`
    operands: tuple[Size, Size]
    is_parallel: bool = False

    @property
    def reads(self) -> set[Buffer]:
        return set()

    writes = reads


@dataclass(frozen=True)
class For:
    """`for start in range(0, extent, step)`. Its scratch holds only the current tile.

    If it is parallel, threads divide its turns, and those of the independent loops that nest in it, as one range. Any
    other step around those inner loops is repeated by each thread that comes by, and so may write only scratch.
    """

    start: Dim
    extent: Size
    step: int
    body: tuple[Step, ...]
    is_independent: bool = True  # its turns may run in any order
    is_parallel: bool = False

    @cached_property
    def reads(self) -> set[Buffer]:
        return {buffer for step in self.body for buffer in step.reads}

    @cached_property
    def writes(self) -> set[Buffer]:
        return {buffer for step in self.body for buffer in step.writes}

    @property
    def inner(self) -> For | None:
        """The loop whose turns are divided together with this one's."""
        last = self.body[-1]
        return last if isinstance(last, For) and last.is_independent else None


@dataclass(frozen=True)
class If:
    """Chooses a schedule when the program runs: by a size that is at least 0, or by the bool in a buffer."""

    condition: Dim | Buffer
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]
    is_parallel: bool = field(default=True, init=False)  # every thread takes the branch

    @cached_property
    def reads(self) -> set[Buffer]:
        flags = [self.condition] if isinstance(self.condition, Buffer) else []
        return {*flags, *(buffer for step in (*self.then, *self.otherwise) for buffer in step.reads)}

    @cached_property
    def writes(self) -> set[Buffer]:
        return {buffer for step in (*self.then, *self.otherwise) for buffer in step.writes}


Step: TypeAlias = Lowered | Let | For | If

SIZE_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max, "floordiv": operator.floordiv}


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, and then those inside it."""
    for step in steps:
        yield step
        if isinstance(step, For | If):
            yield from walk((*step.then, *step.otherwise) if isinstance(step, If) else step.body)


class Nest:
    """Builds nested steps with `with` blocks. Sizes that are known stay plain ints."""

    def __init__(self, prefix: str) -> None:
        self.steps: list[Step] = []
        self._prefix, self._names = prefix, 0

    def let(self, function: str, a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return SIZE_FUNCTIONS[function](a, b)
        self.steps.append(Let(name := self._fresh(), function, (a, b)))
        return name

    @contextmanager
    def tiles(self, extent: Size, step: int = 1, is_independent: bool = True) -> Iterator[tuple[Size, Size]]:
        """The start and the length of each tile of an axis."""
        outer, self.steps, start = self.steps, [], self._fresh()
        if isinstance(extent, int) and extent <= step:
            yield 0, extent
        elif step == 1 or (isinstance(extent, int) and extent % step == 0):
            yield start, step
        else:
            yield start, self.let("min", extent - start, step)
        self.steps = [*outer, For(start, extent, step, tuple(self.steps), is_independent)]

    @contextmanager
    def points(self, shape: Shape) -> Iterator[list[Size]]:
        """Each index of some axes. There is a loop even if there is no axis, so that scratch has one around it."""
        with ExitStack() as loops:
            yield [loops.enter_context(self.tiles(length))[0] for length in shape or [1]][: len(shape)]

    def finish(self) -> Step:
        (outermost,) = self.steps
        return outermost

    def _fresh(self) -> Dim:
        self._names += 1
        return dim(f"@{self._prefix}{self._names}")
