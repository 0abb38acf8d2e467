"""Channel-last 3 x 3 convolutions by Winograd's algorithm, with as few as a quarter of the multiplications.

A block of the image is padded and transformed. Then a small product for each point of a tile multiplies it by a panel
of the transformed filters, and the way back ends in the convolution's epilogue. A run whose operands do not suit, as
the last operand of the "dot" says, takes the direct way.
"""

from __future__ import annotations

import math

from sot_kernels.ir.filters import Algorithm
from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.sizes import Shape, Size, dense_strides, inner_product, volume
from sot_kernels.loops.steps import Access, Buffer, Depth, Instr, Loop, Patches, Store, copy_loop
from sot_kernels.schedule import conv_costs
from sot_kernels.schedule.channels_last import as_indirect, parts_of, schedule_directly, without_unit_axes, zeros
from sot_kernels.schedule.plan import If, Nest, Step
from sot_kernels.schedule.winograd_transforms import TAPS, planes, transform_loop, transforms
from sot_kernels.target import Target

_DTYPE = "float32"
_SPARE_ROWS = 10  # that the last register tile of a product may overshoot


def schedule_winograd(loop: Loop, target: Target) -> Step:
    dot, patches, method = parts_of(loop)
    suits, steps = dot.accesses[2].buffer, _Convolution(loop, dot, patches, method, target).steps()
    assert suits is not None
    return If(suits, steps, tuple(schedule_directly(loop, target)))


class _Convolution:
    def __init__(self, loop: Loop, dot: Instr, patches: Patches, method: Algorithm, target: Target) -> None:
        self.loop, self.patches, self.method, self.target = loop, patches, method, target
        self.weights = dot.accesses[0]._replace(strides=(dot.attr.left_stride, dot.accesses[0].strides[-1]))
        self.image = dot.accesses[1]._replace(strides=(*patches.strides, 1))
        _, self.panels, _, self.channels, self.width = method.panels
        self.side, self.stride = method.side, patches.slides[-1].stride
        self.transforms = transforms(self.side, self.stride)
        self.points = len(self.transforms.image)
        self.blocks = conv_costs.winograd_blocks(target, method, patches.lengths, self.stride)
        self.tiles = math.prod(self.blocks.tiles)

    def steps(self) -> tuple[Step, ...]:
        (samples, down, across), side, nest = self.blocks.tiles, self.side, Nest("block")
        batch, height, width = self.patches.lengths
        filters = self._transformed_filters(nest)
        with (
            nest.tiles(batch, samples) as (sample, count),
            nest.tiles(height, side * down) as (top, rows),
            nest.tiles(width, side * across) as (left, columns),
        ):
            tiles = count, *(nest.let("floordiv", size + (side - 1), side) for size in (rows, columns))
            pixels = self._transform_image(nest, (sample, top, left), tiles)
            with nest.tiles(self.panels) as (panel, _):
                products = self._multiply(
                    nest, pixels, filters, panel, volume(tiles), self._next_band(sample, top, left)
                )
                result = self._transform_products(nest, products, tiles)
                corner, shape = (
                    (sample, top, left, panel * self.width),
                    (count, rows, columns, self._count(nest, panel)),
                )
                nest.steps.append(self._epilogue(result, corner, shape))
        return tuple(nest.steps)

    def _count(self, nest: Nest, panel: Size) -> Size:
        """The filters in a panel."""
        count = self.method.shape[0]
        return nest.let("min", count - panel * self.width, self.width) if count % self.width else self.width

    def _transformed_filters(self, nest: Nest) -> Access:
        """Strides lead to the next panel and the next point. Unless they are kept, this is room for a few."""
        plane = self.blocks.channels * self.width
        if self.method.is_packed:
            start = self.weights.offset + math.prod(self.method.panels)
            return Access(self.weights.buffer, start, (self.points**2 * plane, plane))
        if not self.blocks.keeps_filters:
            room = planes("scratch", self.points, plane)
            return room._replace(strides=(0, room.strides[0]))
        room = planes("temporary", self.points, plane, self.panels)
        room = room._replace(strides=(self.points**2 * room.strides[0], room.strides[0]))
        each = conv_costs.divisor(self.channels, conv_costs.WINOGRAD_CHANNELS)
        with nest.tiles(self.panels) as (panel, _), nest.tiles(self.channels, each) as (first, _):
            place = room.moved(0, panel)
            self._transform_filters(nest, panel, first, each, place._replace(offset=place.offset + first * self.width))
        return room

    def _transform_filters(self, nest: Nest, panel: Size, channel: Size, count: int, target: Access) -> None:
        lines, width = count * TAPS**2, self.width
        taps, source = _dense((lines, width)), self.weights.moved(1, panel * width).moved(0, channel * TAPS**2)
        if self.method.shape[0] % width:
            nest.steps.append(zeros(taps, (lines, width)))
        nest.steps.append(copy_loop((lines, self._count(nest, panel)), source, taps))
        rows = taps._replace(strides=(TAPS**2 * width, 1)), (TAPS * width, width)
        places = target._replace(strides=(width, 1)), self._across_planes(target.strides[1])
        nest.steps.append(transform_loop(self.transforms.filters, (count, width), *rows, *places))

    def _transform_image(self, nest: Nest, corner: Shape, tiles: Shape) -> Access:
        """Returns planes, each with the rows of one block of channels after those of another."""
        padded, each, step = self._padded(nest, corner, tiles), self.blocks.channels, self.side * self.stride
        sample, down, across, _ = padded.strides
        pixels = planes("scratch", self.points, self.tiles * self.channels)
        source = padded._replace(strides=(sample, step * down, step * across, each, 1))
        target = pixels._replace(strides=(*(each * n for n in dense_strides(tiles)), self.tiles * each, 1))
        places = source, (down, across), target, self._across_planes(pixels.strides[0])
        loop = transform_loop(self.transforms.image, (*tiles, self.channels // each, each), *places)
        nest.steps.append(without_unit_axes(loop))
        return pixels

    def _padded(self, nest: Nest, corner: Shape, tiles: Shape) -> Access:
        """A copy of the pixels that some tiles read, with zeros for those outside the image."""
        step = self.side * self.stride
        full, shape = (
            [n[0], *(step * (x - 1) + self.points for x in n[1:]), self.channels] for n in (self.blocks.tiles, tiles)
        )
        padded = inside = _dense(tuple(full))
        source = self.image.moved(0, corner[0])
        for axis in (1, 2):
            origin = corner[axis] * self.stride - self.patches.slides[axis].before
            start = nest.let("max", origin, 0)
            stop = nest.let("max", nest.let("min", origin + shape[axis], self.patches.extents[axis]), start)
            for first, length in ((0, start - origin), (stop - origin, origin + shape[axis] - stop)):
                if length != 0:
                    nest.steps.append(zeros(inside.moved(axis, first), (*shape[:axis], length, *shape[axis + 1 :])))
            source, inside, shape[axis] = source.moved(axis, start), inside.moved(axis, start - origin), stop - start
        nest.steps.append(without_unit_axes(copy_loop(tuple(shape), source, inside)))
        return padded

    def _next_band(self, sample: Size, top: Size, left: Size) -> list[Access]:
        """What the products prefetch, unless they need to for their filters: a share of the rows that come next."""
        (samples, down, across), step = self.blocks.tiles, self.side * self.stride
        if samples > 1 or not self.blocks.has_small_filters:
            return []
        below = top * self.stride + step * (down - 1) + self.points - self.patches.slides[1].before
        start = self.image.moved(0, sample).moved(1, below).moved(2, left * self.stride * step * down)
        each = step * step * self.channels // self.points**2 + 1  # elements, for one point of one tile
        return [start._replace(strides=(each * down * across, each, 0))]

    def _multiply(
        self, nest: Nest, pixels: Access, filters: Access, panel: Size, tiles: Size, ahead: list[Access]
    ) -> Access:
        each, width, points = self.blocks.channels, self.width, self.points**2
        products = planes("scratch", self.points, (self.tiles + _SPARE_ROWS) * width)
        if adds := each < self.channels:
            nest.steps.append(zeros(products, (points, tiles * width)))
        with nest.tiles(self.channels, each, is_independent=False) as (channel, _):
            if not self.blocks.keeps_filters:
                self._transform_filters(nest, panel, channel, each, filters)
                ahead = [pixels.moved(1, (channel + each) * self.tiles)._replace(strides=(pixels.strides[0], each, 0))]
            operands = (
                filters.moved(0, panel)._replace(strides=(filters.strides[1], 0, 0)),
                pixels.moved(1, channel * self.tiles)._replace(strides=(pixels.strides[0], 0, 0)),
                *ahead,
            )
            rows = Patches(1, 1, width, each, (Slide(1, tiles),), (tiles,), (each,))
            dot = Instr("dot", _DTYPE, (), operands, Depth(each, width, 1, rows))
            store = Store(products._replace(strides=(products.strides[0], width, 1)), 0)
            loop = Loop((points, tiles, width), (dot,), (store,))
            nest.steps.append(as_indirect(loop, self.target, self.tiles, "add" if adds else "store"))
        return products

    def _transform_products(self, nest: Nest, products: Access, tiles: Shape) -> Access:
        (samples, *space), side, width = self.blocks.tiles, self.side, self.width
        result = _dense((samples, *(side * count for count in space), width))
        sample, down, across, _ = result.strides
        source = products._replace(strides=dense_strides((*tiles, width)))
        target = result._replace(strides=(sample, side * down, side * across, 1))
        places = source, self._across_planes(products.strides[0]), target, (down, across)
        nest.steps.append(without_unit_axes(transform_loop(self.transforms.products, (*tiles, width), *places)))
        return result

    def _across_planes(self, pitch: Size) -> Shape:
        return self.points * pitch, pitch

    def _epilogue(self, result: Access, corner: Shape, shape: Shape) -> Loop:
        def moved(access: Access) -> Access:
            step = self.patches.window_stride(access) or 0
            strides = (*(step * n for n in dense_strides(self.patches.lengths)), access.strides[-1])
            return Access(access.buffer, access.offset + inner_product(corner, strides), strides)

        loop = self.loop.map_accesses(moved).with_dot(Instr("load", _DTYPE, (), (result,)))
        return without_unit_axes(Loop(shape, loop.body, loop.stores))


def _dense(shape: Shape) -> Access:
    return Access(Buffer("scratch", _DTYPE, volume(shape)), 0, dense_strides(shape))
