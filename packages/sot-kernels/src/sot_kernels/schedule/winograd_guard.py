"""Whether the operands of one run suit Winograd's algorithm, so that it differs from the direct way only by rounding.

It adds terms that cancel. So it spreads an infinity or an outlier's rounding error over a whole tile, and it leaves
noise where the direct way is exact: in counts, under masked taps, and in windows of nothing but zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from sot_kernels.ir.sizes import Shape, dense_strides, volume
from sot_kernels.loops.steps import Access, Buffer, Instr, Loop, Store
from sot_kernels.schedule.axes import ordered
from sot_kernels.schedule.winograd_transforms import Arithmetic

_OUTLIER = 2048  # times the mean magnitude
_LARGEST = 1e9  # magnitude, so that no transform can overflow
_GRID, _MOST_ON_GRID = 16, 1 / 16  # a filter with more multiples of 1/16, such as zeros and ones, was not just learnt

_Term: TypeAlias = Callable[[Arithmetic, int], int]


def guard(image: Access, space: Shape, filters: Access, matrix: Shape, allows_zeros: bool, flag: Buffer) -> list[Loop]:
    """Loops that store the answer in `flag`. `space` has the channels second, and `matrix` a row for each filter."""
    by_pixel, (peaks, sums) = _reduced(space, {1}, [(image, _magnitude, "max"), (image, _magnitude, "add")])
    by_filter, (heaviest, counts) = _reduced(matrix, {1}, [(filters, _magnitude, "max"), (filters, _on_grid, "add")])
    of_image, (largest, faintest, total) = _totals(
        (space[0], 1, *space[2:]), [(peaks, "max"), (peaks, "min"), (sums, "add")]
    )
    of_filters, (weight, count) = _totals((matrix[0], 1), [(heaviest, "max"), (counts, "max")])

    body = Arithmetic()
    pixels, depth = (
        body.apply("cast", body.add(Instr("index", "int64", accesses=(Access(None, size, (0,)),))))
        for size in (volume(space), matrix[1])
    )
    limit = body.combine(None, (_OUTLIER, body.apply("div", body.load(total), pixels)))
    tests = [
        ("le", body.load(largest), body.apply("min", limit, body.const(_LARGEST))),
        ("le", body.load(weight), body.const(_LARGEST)),
        ("le", body.load(count), body.combine(None, (_MOST_ON_GRID, depth))),
        ("le" if allows_zeros else "lt", body.const(0), body.load(faintest)),
    ]
    suits, *others = (body.apply(op, a, b, dtype="bool") for op, a, b in tests)
    for other in others:
        suits = body.apply("and", suits, other, dtype="bool")
    verdict = Loop((1,), body.finish(), (Store(Access(flag, 0, (0,)), suits),))
    return [by_pixel, by_filter, of_image, of_filters, verdict]


def _magnitude(body: Arithmetic, x: int) -> int:
    return body.apply("abs", x)


def _on_grid(body: Arithmetic, x: int) -> int:
    scaled = body.combine(None, (_GRID, x))
    return body.apply("cast", body.apply("eq", body.apply("rint", scaled), scaled, dtype="bool"))


def _reduced(shape: Shape, axes: set[int], parts: Sequence[tuple[Access, _Term, str]]) -> tuple[Loop, list[Access]]:
    """One loop that reduces a term of each source, and its results."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    strides = tuple(0 if axis in axes else stride for axis, stride in enumerate(dense_strides(kept)))
    body, results = Arithmetic(), [Access(Buffer("temporary", "float32", volume(kept)), 0, strides) for _ in parts]
    stores = tuple(
        Store(to, term(body, body.load(x)), combine) for to, (x, term, combine) in zip(results, parts, strict=True)
    )
    loop = Loop(shape, body.finish(), stores, frozenset(axes))
    needed = [axis for axis, size in enumerate(shape) if size != 1]
    return ordered(loop.with_axes(needed) if axes & {*needed} else loop), results


def _totals(shape: Shape, parts: Sequence[tuple[Access, str]]) -> tuple[Loop, list[Access]]:
    loop, results = _reduced(shape, {*range(len(shape))}, [(x, _magnitude, combine) for x, combine in parts])
    return loop, [result._replace(strides=(0,)) for result in results]
