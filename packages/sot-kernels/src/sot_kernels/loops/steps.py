"""The loop IR: what runs, in order, over which memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from sot_kernels.ir.filters import Algorithm
from sot_kernels.ir.orders import Method
from sot_kernels.ir.precisions import Packing
from sot_kernels.ir.primitives import DTYPES, PRIMITIVES, Slide
from sot_kernels.ir.sizes import Shape, Size, dense_strides, inner_product, volume
from sot_kernels.ir.values import Value
from sot_kernels.loops.layouts import flat_stride

_COST_OF_A_KEY, _COST_OF_A_PLACE = 32, 512  # in a sort, which has no vectors


@dataclass(eq=False, slots=True)
class Buffer:
    role: Literal["param", "output", "temporary", "scratch"]  # each thread has scratch of its own
    dtype: str
    length: Size
    position: int = -1  # among the program's parameters and then its outputs
    value: Value | None = None  # what it holds in the end, unless a pass has made it for itself
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def nbytes(self) -> Size:
        return self.length * DTYPES[self.dtype].itemsize


class Access(NamedTuple):
    """The element `offset + sum(strides[a] * i[a])` of a buffer at the point `i`; with no buffer, that number."""

    buffer: Buffer | None
    offset: Size
    strides: Shape

    def moved(self, axis: int, steps: Size) -> Access:
        return Access(self.buffer, self.offset + steps * self.strides[axis], self.strides)


class Instr(NamedTuple):
    """One scalar step of a loop's body. `args` are positions of earlier ones.

    Besides the elementwise primitives there are:
    - "const": `attr` holds its bits;
    - "fma": `args[0] * args[1] + args[2]`, which may be rounded once or twice;
    - "index": the number that its access describes;
    - "load": its access, displaced by `args[0]` elements if there is an argument;
    - "dot": the sum of products of its two accesses, each advancing as `attr`, a `Depth`, says.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    accesses: tuple[Access, ...] = ()
    attr: Any = None

    @property
    def is_plain_load(self) -> bool:
        return self.op == "load" and not self.args

    @property
    def cost(self) -> int:
        return PRIMITIVES[self.op].cost if self.op in PRIMITIVES else int(self.op != "const")


class Patches(NamedTuple):
    """The right operand of a convolution, as a matrix: a row for each channel and tap, a column for each window."""

    batch: Size
    groups: int
    filters: Size  # in each group
    channels: Size  # in each group
    slides: tuple[Slide, ...]
    extents: Shape  # of the image, along the slides
    strides: Shape  # the last is 1, unless channels are last
    method: Algorithm | None = None  # if channels are last. The batch is then one more slide.

    @property
    def lengths(self) -> Shape:
        return tuple(slide.length for slide in self.slides)

    @property
    def taps(self) -> Size:
        return volume(slide.taps for slide in self.slides)

    def window_stride(self, access: Access) -> Size | None:
        """The step from one window to the next, if an access of the convolution's loop walks them as one axis."""
        lengths = tuple(length for length in self.lengths if length != 1)
        strides = access.strides[:-1] if self.method else access.strides
        return flat_stride(lengths, strides[len(strides) - len(lengths) :])

    def suits_epilogue(self, access: Access) -> bool:
        return self.window_stride(access) is not None and (not self.method or access.strides[-1] in (0, 1))


class Folded(NamedTuple):
    """Several axes that serve as a matrix's rows or depth, although no single stride walks them."""

    shape: Shape
    strides: Shape


class Depth(NamedTuple):
    length: Size
    left_stride: Size
    right_stride: Size  # between channels, if there are patches
    patches: Patches | None = None
    folds: tuple[Folded, Folded] | None = None  # the left operand's rows and depth, whose own strides are then 0
    is_packed: bool = False  # the right operand lies in panels, one after another, and each of their rows is dense
    packing: Packing | None = None  # the right operand is a packed matrix, whose strides only locate its strips


class Store(NamedTuple):
    access: Access
    value: int
    combine: str | None = None  # reduces over the loop's reduced axes
    overwrites: bool = False  # an earlier store may have written these elements, so fusion must keep their order
    shift: int | None = None  # for a scatter: the instruction whose result displaces the element that is added to
    adds: bool = True  # or else the scatter replaces that element


@dataclass(frozen=True)
class Loop:
    """At each point of `shape`: compute the body, then do the stores. Only a scatter's points have an order."""

    shape: Shape
    body: tuple[Instr, ...]
    stores: tuple[Store, ...]
    reduced: frozenset[int] = frozenset()
    is_parallel: bool = False  # threads divide it

    @cached_property
    def accesses(self) -> list[Access]:
        return [access for instr in self.body for access in instr.accesses] + [s.access for s in self.stores]

    @cached_property
    def reads(self) -> set[Buffer]:
        return {access.buffer for instr in self.body for access in instr.accesses if access.buffer}

    @cached_property
    def writes(self) -> set[Buffer]:
        return {store.access.buffer for store in self.stores if store.access.buffer}

    @cached_property
    def gathered(self) -> set[Buffer | None]:
        """The buffers that it reads at places which depend on data."""
        return {instr.accesses[0].buffer for instr in self.body if instr.op == "load" and instr.args}

    @cached_property
    def dot(self) -> Instr | None:
        return next((instr for instr in self.body if instr.op == "dot"), None)

    @property
    def patches(self) -> Patches | None:
        return self.dot.attr.patches if self.dot else None

    @cached_property
    def is_scan(self) -> bool:
        """It reduces one axis, in order, and stores the total after every step."""
        return any(s.combine and s.access.strides[axis] != 0 for s in self.stores for axis in self.reduced)

    @property
    def is_scatter(self) -> bool:
        return self.stores[0].shift is not None

    @cached_property
    def cost(self) -> int:
        return sum(instr.cost for instr in self.body)

    @cached_property
    def work(self) -> Size:
        """A rough count of scalar instructions."""
        return volume(self.shape) * (self.cost + (self.dot.attr.length if self.dot else 0))

    def with_dot(self, dot: Instr) -> Self:
        return replace(self, body=tuple(dot if instr.op == "dot" else instr for instr in self.body))

    def map_accesses(self, change: Callable[[Access], Access], **fields: Any) -> Self:
        """Any other `fields` are replaced too."""
        body = [Instr(*i[:3], tuple(map(change, i.accesses)), i.attr) if i.accesses else i for i in self.body]
        stores = [Store(change(store.access), *store[1:]) for store in self.stores]
        return replace(self, body=tuple(body), stores=tuple(stores), **fields)

    def with_axes(self, axes: Sequence[int], shape: Sequence[Size] | None = None) -> Loop:
        """Keep these axes, in this order, and with these lengths."""
        return self.map_accesses(
            lambda access: Access(access.buffer, access.offset, tuple(map(access.strides.__getitem__, axes))),
            shape=tuple(shape or map(self.shape.__getitem__, axes)),
            reduced=frozenset([new for new, old in enumerate(axes) if old in self.reduced]),
        )

    def at(self, point: Sequence[Size]) -> Self:
        """The rest of the loop, at one index of its first axes, which are not reduced."""
        rank = len(point)
        inner = self.map_accesses(
            lambda a: Access(a.buffer, a.offset + inner_product(point, a.strides[:rank]), a.strides[rank:])
        )
        return replace(inner, shape=self.shape[rank:], reduced=frozenset(axis - rank for axis in self.reduced))

    def split(self, axis: int, lengths: Shape) -> Loop:
        """Make several axes of one that is not reduced."""

        def spread(access: Access) -> Access:
            steps = (access.strides[axis] * stride for stride in dense_strides(lengths))
            return access._replace(strides=(*access.strides[:axis], *steps, *access.strides[axis + 1 :]))

        reduced = frozenset(other + (len(lengths) - 1) * (other > axis) for other in self.reduced)
        shape = (*self.shape[:axis], *lengths, *self.shape[axis + 1 :])
        return self.map_accesses(spread, shape=shape, reduced=reduced)


def copy_loop(shape: Shape, source: Access, target: Access) -> Loop:
    assert source.buffer is not None
    return Loop(shape, (Instr("load", source.buffer.dtype, (), (source,)),), (Store(target, 0, overwrites=True),))


@dataclass(frozen=True)
class Check:
    """Stop, unless the bool in `flag` is true."""

    flag: Buffer
    work: ClassVar[Size] = 0
    is_parallel: ClassVar[bool] = True  # every thread stops

    @property
    def reads(self) -> set[Buffer]:
        return {self.flag}

    @property
    def writes(self) -> set[Buffer]:
        return set()


@dataclass(frozen=True)
class Sort:
    """For each row of `keys`, the positions of the `count` least. Both are dense."""

    keys: Buffer
    positions: Buffer
    scratch: Buffer
    rows: Size
    length: Size
    count: Size
    method: Method
    is_parallel: bool = False

    @property
    def reads(self) -> set[Buffer]:
        return {self.keys}

    @property
    def writes(self) -> set[Buffer]:
        return {self.positions, self.scratch}

    @property
    def work(self) -> Size:
        return self.rows * (_COST_OF_A_KEY * self.length + _COST_OF_A_PLACE * self.count)


@dataclass(frozen=True)
class Recurrence:
    """Two loops that alternate along their first axis, which is the turn. Their second is the row."""

    product: Loop
    cell: Loop
    is_parallel: ClassVar[bool] = False  # its schedule replaces it

    @cached_property
    def reads(self) -> set[Buffer]:
        return self.product.reads | self.cell.reads

    @cached_property
    def writes(self) -> set[Buffer]:
        return self.product.writes | self.cell.writes

    @property
    def work(self) -> Size:
        return self.product.work + self.cell.work


Lowered: TypeAlias = Loop | Check | Sort | Recurrence


class Body:
    """A loop body under construction, in which equal instructions are one."""

    def __init__(self, instrs: Sequence[Instr] = ()) -> None:
        self._instrs = list(instrs)
        self._positions = {instr: position for position, instr in enumerate(instrs)}

    def add(self, instr: Instr) -> int:
        position = self._positions.setdefault(instr, len(self._instrs))
        if position == len(self._instrs):
            self._instrs.append(instr)
        return position

    def finish(self) -> tuple[Instr, ...]:
        return tuple(self._instrs)
