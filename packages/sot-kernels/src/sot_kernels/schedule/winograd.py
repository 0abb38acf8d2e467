"""3 x 3 convolutions by Winograd's algorithm, with 4/9 or 1/4 of the multiplications.

A block of the image is transposed so that channels come last, and transformed. Then a small product for each point of a
tile multiplies it by the transformed filters, and the way back ends in the convolution's epilogue.

Each run first tests its operands, and takes the direct way if they do not suit.
"""

from __future__ import annotations

from typing import Literal, cast

from sot_kernels.ir.sizes import Shape, Size, dense_strides, names_in, resolve, volume
from sot_kernels.loops.steps import Access, Buffer, Depth, Instr, Loop, Patches, Store, copy_loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import collapsed
from sot_kernels.schedule.costs import WinogradBlocks
from sot_kernels.schedule.plan import Gemm, If, Nest, Product, Step
from sot_kernels.schedule.products import scheduled
from sot_kernels.schedule.winograd_guard import guard
from sot_kernels.schedule.winograd_transforms import TAPS, TRANSFORMS, Arithmetic, transform_loop
from sot_kernels.target import Target

_LARGE_SIZE = 4096  # if symbolic sizes of this do not suit, none does
_DTYPE = "float32"


def with_winograd(direct: Product, target: Target, layers_after: int) -> list[Step]:
    """The steps of a convolution, which are just `direct` unless Winograd's algorithm may be faster."""
    patches = direct.patches
    if patches is None or direct.product.dtype != _DTYPE or not _has_3x3_filters(patches):
        return [direct]
    channels, filters = cast(int, patches.channels), cast(int, patches.filters)
    blocks, spare = costs.best_winograd(target, channels, filters, patches.batch, patches.lengths, layers_after)
    if resolve(spare, dict.fromkeys(names_in(spare), _LARGE_SIZE)) < 0:
        return [direct]
    convolution = _Convolution(direct, patches, blocks, target)
    suits = Buffer("temporary", "bool", 1)
    steps: list[Step] = [*convolution.test_operands(suits), If(suits, convolution.steps(), (direct,))]
    return steps if isinstance(spare, int) else [If(spare, tuple(steps), (direct,))]


def _has_3x3_filters(patches: Patches) -> bool:
    sides = zip(patches.slides, patches.extents, strict=True)
    paddings = [padding for s, extent in sides for padding in (s.before, s.reach - s.before - extent)]
    return (
        [(s.taps, s.stride, s.dilation) for s in patches.slides] == [(TAPS, 1, 1)] * 2
        and all(padding in range(TAPS) for padding in paddings)  # so that every block has some of the image
        and patches.groups == 1
        and isinstance(patches.channels * patches.filters, int)
    )


class _Convolution:
    def __init__(self, loop: Product, patches: Patches, blocks: WinogradBlocks, target: Target) -> None:
        self.loop, self.patches, self.blocks, self.target = loop, patches, blocks, target
        self.channels, self.filters = cast(int, patches.channels), cast(int, patches.filters)
        (left, right), depth = loop.product.accesses, loop.product.attr
        self.weights = left._replace(strides=(left.strides[-2], depth.left_stride))
        self.image = right._replace(strides=(_batch_stride(right), depth.right_stride, *patches.strides))
        self.columns = blocks.filters + -blocks.filters % costs.lanes(target, _DTYPE)
        self.side, self.points, self.transforms = blocks.side, blocks.side + TAPS - 1, TRANSFORMS[blocks.side]
        self.tiles = blocks.height * blocks.width

    def test_operands(self, flag: Buffer) -> list[Loop]:
        space, matrix = (
            (self.patches.batch, self.channels, *self.patches.extents),
            (self.filters, self.channels * TAPS**2),
        )
        # In a tile of 2, an output is computed from its own window alone, so one of zeros gives exactly 0.
        return guard(self.image, space, self.weights, matrix, self.side == 2, flag)

    def steps(self) -> tuple[Step, ...]:
        blocks, (height, width), nest = self.blocks, self.patches.lengths, Nest("block")
        # The transformed filters of one block of channels. If they are all of them, they are made once.
        filters = self._planes("temporary" if blocks.keeps_filters else "scratch", blocks.channels * self.columns)
        if blocks.keeps_filters:
            with nest.tiles(self.channels, costs.divisor(self.channels, costs.WINOGRAD_CHANNELS)) as (first, count):
                self._transform_filters(nest, 0, first, count, filters.moved(1, first * self.columns))
        with (
            nest.tiles(self.patches.batch) as (sample, _),
            nest.tiles(height, self.side * blocks.height) as (top, rows),
            nest.tiles(width, self.side * blocks.width) as (left, columns),
        ):
            down, across = (nest.let("floordiv", size + (self.side - 1), self.side) for size in (rows, columns))
            pixels = self._transform_image(nest, sample, (top, left), (down, across))
            with nest.tiles(self.filters, blocks.filters) as (first, _):
                products = self._multiply(nest, pixels, filters, first, down * across)
                result = self._transform_products(nest, products, (down, across), (rows, columns))
                nest.steps.append(self._epilogue(result, (sample, first, top * width + left), rows, columns))
        return tuple(nest.steps)

    def _transform_filters(self, nest: Nest, first: Size, channel: Size, count: Size, target: Access) -> None:
        taps = _dense((count * TAPS * TAPS, self.columns))
        source = _swapped(self.weights.moved(0, first).moved(1, channel * TAPS * TAPS))
        if self.columns != self.blocks.filters:
            nest.steps.append(_zeros(taps, (count * TAPS * TAPS, self.columns)))
        nest.steps.append(copy_loop((count * TAPS * TAPS, self.blocks.filters), source, taps))
        rows = taps._replace(strides=(TAPS * TAPS * self.columns, 1)), (TAPS * self.columns, self.columns)
        planes = target._replace(strides=(self.columns, 1)), self._across_planes(target)
        nest.steps.append(transform_loop(self.transforms.filters, TAPS, (count, self.columns), *rows, *planes))

    def _transform_image(self, nest: Nest, sample: Size, corner: Shape, tiles: Shape) -> Access:
        """Returns planes, each with the rows of one block of channels after those of another."""
        blocks, source = self.blocks, self.image.moved(0, sample)
        source = source._replace(strides=(*source.strides[2:], source.strides[1]))
        padded = inside = _dense((self.side * blocks.height + 2, self.side * blocks.width + 2, self.channels))
        lengths = []
        for axis, (slide, extent) in enumerate(zip(self.patches.slides, self.patches.extents, strict=True)):
            origin = corner[axis] - slide.before
            start, stop = nest.let("max", origin, 0), nest.let("min", origin + self.side * tiles[axis] + 2, extent)
            source, inside = source.moved(axis, start), inside.moved(axis, start - origin)
            lengths.append(stop - start)
        extents = [self.side * count + 2 for count in tiles]
        nest.steps += [_zeros(padded, (*extents, self.channels)), copy_loop((*lengths, self.channels), source, inside)]
        down, across, each = *padded.strides[:2], blocks.channels
        pixels = self._planes("scratch", self.tiles * self.channels)
        source = padded._replace(strides=(self.side * down, self.side * across, each, 1))
        target = pixels._replace(strides=(tiles[1] * each, each, self.tiles * each, 1))
        shape = (*tiles, self.channels // each, each)
        places = source, (down, across), target, self._across_planes(pixels)
        nest.steps.append(transform_loop(self.transforms.image, self.points, shape, *places))
        return pixels

    def _multiply(self, nest: Nest, pixels: Access, filters: Access, first: Size, tiles: Size) -> Access:
        each, products = self.blocks.channels, self._planes("scratch", self.tiles * self.columns)
        accumulates = each < self.channels
        if accumulates:
            nest.steps.append(_zeros(products, (self.points**2, tiles * self.columns)))
        with nest.tiles(self.channels, each, is_independent=False) as (channel, _):
            if not self.blocks.keeps_filters:
                self._transform_filters(nest, first, channel, each, filters)
            left = pixels.moved(1, channel * self.tiles)._replace(strides=(pixels.strides[0], each, 0))
            right = filters._replace(strides=(filters.strides[0], 0, 1))
            dot = Instr("dot", _DTYPE, (), (left, right), Depth(each, 1, self.columns))
            store = Store(products._replace(strides=(products.strides[0], self.columns, 1)), 0)
            panel = costs.even_panel_width(self.target, _DTYPE, self.columns)
            schedule = Gemm(panel, stores_directly=True, accumulates=accumulates)
            nest.steps.append(scheduled(Loop((self.points**2, tiles, self.columns), (dot,), (store,)), schedule))
        return products

    def _transform_products(self, nest: Nest, products: Access, tiles: Shape, space: Shape) -> Access:
        """Returns a block of the convolution, with its filters first again."""
        height, width = self.side * self.blocks.height, self.side * self.blocks.width
        pixels, result = _dense((height, width, self.columns)), _dense((self.blocks.filters, height, width))
        down, across = pixels.strides[:2]
        source = products._replace(strides=(tiles[1] * self.columns, self.columns, 1))
        target = pixels._replace(strides=(self.side * down, self.side * across, 1))
        places = source, self._across_planes(products), target, (down, across)
        nest.steps.append(transform_loop(self.transforms.products, self.points, (*tiles, self.columns), *places))
        if space[1] == self.patches.lengths[1] and isinstance(space[1], int):  # then the epilogue walks one long row
            result = result._replace(strides=(height * width, space[1], 1))
        by_rows = result._replace(strides=(result.strides[1], result.strides[0], 1))
        source = pixels._replace(strides=(down, 1, across))
        nest.steps.append(copy_loop((space[0], self.blocks.filters, space[1]), source, by_rows))
        return result

    def _planes(self, role: Literal["temporary", "scratch"], length: int) -> Access:
        """One for each point of a tile. They are read and written together, so each starts in another cache set."""
        pitch = length + -length % 32 + 16
        return Access(Buffer(role, _DTYPE, self.points**2 * pitch), 0, (pitch, 1))

    def _across_planes(self, planes: Access) -> Shape:
        return self.points * planes.strides[0], planes.strides[0]

    def _epilogue(self, result: Access, origin: Shape, rows: Size, columns: Size) -> Loop:
        def moved(access: Access) -> Access:
            by_filter, by_window = access.strides[-2:]
            access = access._replace(strides=(_batch_stride(access), by_filter, by_window))
            offset = access.moved(0, origin[0]).moved(1, origin[1]).moved(2, origin[2]).offset
            return Access(access.buffer, offset, (by_filter, by_window * self.patches.lengths[1], by_window))

        loop = self.loop.map_accesses(moved).with_dot(Instr("load", _DTYPE, (), (result,)))
        return collapsed(Loop((self.blocks.filters, rows, columns), loop.body, loop.stores))


def _batch_stride(access: Access) -> Size:
    return access.strides[0] if len(access.strides) > 2 else 0


def _dense(shape: Shape) -> Access:
    return Access(Buffer("scratch", _DTYPE, volume(shape)), 0, dense_strides(shape))


def _swapped(access: Access) -> Access:
    return access._replace(strides=access.strides[::-1])


def _zeros(target: Access, shape: Shape) -> Loop:
    body = Arithmetic()
    store = Store(target, body.const(0))
    return collapsed(Loop(shape, body.finish(), (store,)))
