"""The gradient of 3 x 3 filters by Winograd's algorithm: the same transforms, with their roles exchanged.

Each result is a sum over the whole batch, so an outlier's rounding error is no larger than in the direct way. What is
within the noise of cancelling terms is set to 0, and if any result is not finite, the direct way computes them again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from sot_kernels.ir.sizes import Shape, dense_strides, dims_in, estimate, volume
from sot_kernels.loops.steps import Access, Buffer, Depth, Instr, Loop, Store
from sot_kernels.schedule import conv_costs, costs
from sot_kernels.schedule.channels_last import without_unit_axes
from sot_kernels.schedule.plan import If, Step
from sot_kernels.schedule.products import as_gemm, schedule_matmul
from sot_kernels.schedule.winograd_transforms import TAPS, Arithmetic, planes, transform_loop, transforms
from sot_kernels.target import Target

_NOISE = 2.0**-22  # of the summed magnitudes of the terms


class _Gradient(NamedTuple):
    image: Access  # padded, with the strides of the batch, the rows, the columns and the channels
    seed: Access
    space: tuple[int, ...]  # the batch, and the windows along each axis
    channels: int
    filters: int


def schedule_folded(loop: Loop, target: Target) -> Iterator[Step]:
    """A product whose left operand is a view of patches."""
    direct, found = tuple(schedule_matmul(loop, target)), _as_gradient(loop)
    side = conv_costs.gradient_side(target, found.space, found.channels, found.filters) if found else 0
    if not found or not side:
        yield from direct
        return
    (batch, *space), matrices, (store,) = found.space, transforms(side, 1), loop.stores
    tiles, points = (batch, *(length // side for length in space)), len(matrices.image)
    operands, pitches = [], []
    for source, matrix, count in (
        (found.image, matrices.image, found.channels),
        (found.seed, matrices.products.T, found.filters),
    ):
        sample, down, across, _ = source.strides
        pitches.append(pitch := estimate(costs.padded_pitch(count)))
        operands.append(plane := planes("temporary", points, math.prod(tiles) * pitch))
        corners = source._replace(strides=(sample, side * down, side * across, 1))
        places = plane._replace(strides=dense_strides((*tiles, pitch))), (points * plane.strides[0], plane.strides[0])
        yield without_unit_axes(transform_loop(matrix, (*tiles, count), corners, (down, across), *places))
    size = found.channels * found.filters
    left, right = (
        x._replace(strides=(x.strides[0], *steps)) for x, steps in zip(operands, ((1, 0), (0, 1)), strict=True)
    )
    sums = planes("temporary", points, size)
    dot = Instr("dot", "float32", (), (left, right), Depth(math.prod(tiles), pitches[0], pitches[1]))
    product = Store(sums._replace(strides=(sums.strides[0], found.filters, 1)), 0)
    yield as_gemm(Loop((points**2, found.channels, found.filters), (dot,), (product,)), target)
    result, steps = store.access._replace(strides=(1,)), (points * sums.strides[0], sums.strides[0])
    back = transform_loop(matrices.filters.T, (size,), sums._replace(strides=(1,)), steps, result, (TAPS * size, size))
    flag = Buffer("temporary", "bool", 1)
    yield from (_without_noise(back), _find_infinity(result, (TAPS**2 * size,), flag), If(flag, direct, ()))


def _as_gradient(loop: Loop) -> _Gradient | None:
    """Its rows must be the taps and then the channels of a channel-last image, and its depth the windows."""
    assert loop.dot is not None
    (left, right), depth, filters = loop.dot.accesses, loop.dot.attr, loop.shape[-1]
    rows, windows = depth.folds
    is_plain = len(loop.body) == len(loop.stores) == 1 and loop.stores[0].access.strides == (filters, 1)
    if not is_plain or loop.dot.dtype != "float32" or dims_in((loop.shape, depth)) or len(windows.shape) not in (2, 3):
        return None
    space, strides = (1, *windows.shape)[-3:], (0, *windows.strides)[-3:]
    channels = strides[-1]
    if rows != ((TAPS, TAPS * channels), (strides[1], 1)) or (depth.right_stride, right.strides[-1]) != (filters, 1):
        return None
    image, seed = left._replace(strides=(*strides, 1)), right._replace(strides=dense_strides((*space, filters)))
    return _Gradient(image, seed, space, channels, cast(int, filters))


def _without_noise(loop: Loop) -> Loop:
    body = Arithmetic(loop.body)
    sizes = [body.apply("abs", position) for position, instr in enumerate(loop.body) if instr.op == "load"]
    noise = body.apply("mul", body.const(_NOISE), functools.reduce(functools.partial(body.apply, "add"), sizes))

    def cleaned(x: int) -> int:
        return body.apply("select", body.apply("lt", body.apply("abs", x), noise, dtype="bool"), body.const(0), x)

    stores = tuple(store._replace(value=cleaned(store.value)) for store in loop.stores)
    return replace(loop, body=body.finish(), stores=stores)


def _find_infinity(source: Access, shape: Shape, flag: Buffer) -> Loop:
    body = Arithmetic()
    difference = body.apply("sub", *[body.load(source)] * 2)
    store = Store(Access(flag, 0, (0,)), body.apply("ne", difference, body.const(0), dtype="bool"), "or")
    return Loop((volume(shape),), body.finish(), (store,), frozenset({0}))
