"""A loop as a call of a kernel. The less a kernel says of one loop, the more loops share it, and the less LLVM does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace

from sot_kernels.codegen.nest import INTERLEAVE
from sot_kernels.codegen.short_rows import is_interleaving, rows_together
from sot_kernels.ir.sizes import Dim, Size, constant_term, dim, dims_in, map_dims, memoized, names_in
from sot_kernels.loops.steps import Access, Buffer, Loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import rows_summed_together, transposed_axis, vector_axis
from sot_kernels.schedule.plan import Product
from sot_kernels.target import Target

_POINTER_REGISTERS = 12  # a loop with more accesses reaches neighbouring ones from one pointer


@dataclass(frozen=True)
class Call:
    """`kernel(*places, *sizes)`, where each place is passed as its address. A product's scratch is among them.

    After the places comes the cursor, if it looks ahead. A parallel kernel also takes the number of the thread, and
    how many there are.
    """

    kernel: Loop
    places: list[Access]
    sizes: list[Size]


class _Arguments:
    """The sizes that a kernel takes, by their names in it."""

    def __init__(self) -> None:
        self.sizes: dict[Dim, Size] = {}
        self._names: dict[Hashable, Dim] = {}

    def add(self, size: Size, key: Hashable) -> Dim:
        if key not in self._names:
            self._names[key] = name = size_parameter(len(self.sizes))
            self.sizes[name] = size
        return self._names[key]

    def if_symbolic(self, size: Size) -> Size:
        return size if isinstance(size, int) else self.add(size, size)


def as_call(loop: Loop) -> Call:
    """Its kernel serves the loops that differ only in their memory and their symbolic sizes."""
    kernel, places, sizes = _anonymous(loop)
    return Call(kernel, places, list(sizes.values()))


def as_general_call(loop: Loop, target: Target) -> Call:
    """Its code serves other sizes too, with the same bits. That costs each call a few nanoseconds."""
    kernel, places, sizes = _anonymous(loop)
    if type(kernel) is Loop:
        kernel, arguments = _generalised(kernel, target)
        return Call(kernel, places, [sizes[size] if isinstance(size, Dim) else size for size in arguments])
    return Call(replace(kernel, is_outlined=True) if isinstance(kernel, Product) else kernel, places, [*sizes.values()])


@functools.cache
def size_parameter(position: int) -> Dim:
    return dim(f"n{position}")


def size_count(kernel: Loop) -> int:
    return len({name for size in dims_in((kernel.shape, *kernel.accesses, kernel.dot)) for name in names_in(size)})


def _anonymous(loop: Loop) -> tuple[Loop, list[Access], dict[Dim, Size]]:
    """The loop with parameters for its memory and its symbolic sizes, and what they stand for."""
    places: dict[Hashable, tuple[Buffer, Access]] = {}
    arguments, is_crowded = _Arguments(), len(set(loop.accesses)) > _POINTER_REGISTERS

    def anonymous(access: Access) -> Access:
        buffer, offset, strides = access
        named = tuple(map(arguments.if_symbolic, strides))
        if buffer is None:  # even a constant offset is an argument, so that the turns of a loop share a kernel
            return Access(None, arguments.add(offset, access), named)
        key = (buffer, offset - constant_term(offset), strides) if is_crowded else access
        parameter, first = places.setdefault(key, (_parameter(buffer.dtype, len(places)), access))
        return Access(parameter, 0 if first is access else offset - first.offset, named)

    kernel = loop.map_accesses(anonymous)
    stores = tuple(store._replace(overwrites=False) if store.overwrites else store for store in kernel.stores)
    kernel = replace(kernel, shape=tuple(map(arguments.if_symbolic, loop.shape)), stores=stores)
    scratch: list[Access] = []
    if isinstance(kernel, Product):
        scratch = [Access(buffer, 0, ()) for _, buffer in kernel.scratch]
        names = tuple((name, _parameter(x.dtype, -1)) for name, x in kernel.scratch)
        dot = kernel.product._replace(attr=map_dims(arguments.if_symbolic, kernel.product.attr))
        kernel = replace(kernel.with_dot(dot), scratch=names)
    return kernel, [*(access for _, access in places.values()), *scratch], arguments.sizes


@memoized
def _generalised(kernel: Loop, target: Target) -> tuple[Loop, list[Size]]:
    """Make arguments of the numbers that only count passes or lead from one to the next, if that keeps the form."""
    form = _form(kernel, target)
    for longest_kept in (1, costs.OVERLAPPING_TAPS):
        arguments = _Arguments()
        if _form(general := _with_arguments(kernel, target, arguments, longest_kept), target) == form:
            return general, list(arguments.sizes.values())
    return kernel, [size_parameter(position) for position in range(size_count(kernel))]


def _form(loop: Loop, target: Target) -> Hashable:
    """The choices of the code generator that depend on lengths. Some of them decide the order of a sum."""
    choices = vector_axis, transposed_axis, rows_summed_together, is_interleaving
    return *(choice(loop) for choice in choices), rows_together(target, loop)


def _with_arguments(loop: Loop, target: Target, arguments: _Arguments, longest_kept: int) -> Loop:
    lanes, along, across = costs.lanes(target, "float32"), vector_axis(loop), transposed_axis(loop)

    def length(axis: int, size: Size) -> Size:
        if isinstance(size, Dim):
            return arguments.add(size, axis)
        if across is not None and axis in (across, len(loop.shape) - 1):  # only edges need masks
            return arguments.add(size, axis) if size % lanes else lanes * arguments.add(size // lanes, axis)
        if across is None and axis == along:  # the code for the last, partial strip stays exact
            strips, rest = divmod(size, strip := INTERLEAVE * lanes)
            return strip * arguments.add(strips, axis) + rest if strips else rest
        return size if size <= longest_kept else arguments.add(size, axis)

    def general(access: Access) -> Access:
        def stride(axis: int, size: Size) -> Size:
            is_kept = isinstance(size, int) and (abs(size) <= costs.WIDEST_SHUFFLE or (axis, across) == (along, None))
            return size if is_kept else arguments.add(size, (axis, access if is_copy else access.strides))

        offset = access.offset if access.buffer else arguments.add(access.offset, access)
        return Access(access.buffer, offset, tuple(itertools.starmap(stride, enumerate(access.strides))))

    is_copy = len(loop.accesses) == 2
    shape = tuple(itertools.starmap(length, enumerate(loop.shape)))
    return loop.map_accesses(general, shape=shape)


@functools.cache
def _parameter(dtype: str, position: int) -> Buffer:
    return Buffer("param", dtype, 0, position)
