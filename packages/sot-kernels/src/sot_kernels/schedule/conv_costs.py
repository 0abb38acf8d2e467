"""The cost model of convolutions. Costs are in vector multiplications, of which a core does two in a cycle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sot_kernels.ir.filters import Algorithm
from sot_kernels.ir.precisions import STRIP, Packing
from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.sizes import Shape, Size, estimate, volume
from sot_kernels.schedule import costs
from sot_kernels.schedule.instructions import STEPS, best_instruction
from sot_kernels.schedule.winograd_transforms import TAPS, transforms
from sot_kernels.target import Target

# Channels last.
K_BLOCK = 256  # steps that one call of a tile sums. Short sums also round less.
ROWS, ROWS_FOR_LARGE_FILTERS = 48, 256  # of a block, by which all the filters pass
FEW_CHANNELS = 8  # the taps of a row then serve as more channels
DEPTHWISE_STRIP, DEPTHWISE_BLOCK = 8, 4096  # windows that are summed together; elements that wait for the epilogue
MOST_TAPS = 256
TRANSPOSING = 12  # one vector of an image
_TILE_ROWS = {32: {1: 10, 2: 8, 3: 8, 4: 6, 5: 5}, 16: {1: 10, 2: 6, 3: 4}}  # by registers, and then by vectors
_PACKING, _PACKING_FROM_MEMORY = 10, 36  # one vector of live filters
_STREAMING = 16  # one vector of constant filters, from memory
_GATHERING = 6  # one vector of patches, with channels first
_IDLE = 1.08  # with channels first, tiles wait this much longer for their operands
_WIDE_PRODUCT = 96  # channels and filters
_PANELS = 22, 12  # preparing one vector of its filters: live, and constant
_PAIRED = 0.87  # of a product that keeps the adders busy too

# Rounded filters.
_ROUNDING, _COPYING = 5, 6  # one vector of patches
_RATES = {"matrix": 0.6, "dot": 1.2, "pairs": 2.6, "bytes": 8, "fma": 1}  # of an instruction, on a vector of words

# Winograd's algorithm.
WINOGRAD_CHANNELS = 32  # whose filters are transformed together
WINOGRAD_TILES = 24, 64  # in a block: the least that repays reading the filters, and the most
WINOGRAD_LEAST = 1 << 18  # a smaller saving does not repay compiling the transforms
_POINT_COSTS = 7, 5, 6  # of one vector at one point of a tile: of the image, the products and the filters
_WINOGRAD_GAIN = 0.92  # the most that it may cost, as a fraction of the direct way
_MOST_TRANSFORMED = 64 << 20  # bytes, for the gradient of filters
_SIDES = {1: (2, 3, 4), 2: (2, 3)}  # by stride
# These tiles round two and three times worse than the direct way, and the products after them magnify that. A layer
# with constant filters is held to no other implementation's last bits, so it may use them anywhere.
_MOST_LAYERS_AFTER = {(3, 1): 32, (4, 1): 32}
_LONG_CHAIN, _FIRST_LINKS = 56, 6  # products


class Problem(NamedTuple):
    """A convolution, as far as its cost depends on it."""

    batch: Size
    extents: Shape
    slides: Sequence[Slide]
    filters: tuple[int, ...]
    groups: int
    is_constant: bool  # its filters are

    @property
    def pixels(self) -> int:
        """A symbolic batch counts as 1, since that is how services mostly run."""
        return (self.batch if isinstance(self.batch, int) else 1) * estimate(volume(s.length for s in self.slides))


def lanes(target: Target) -> int:
    return costs.lanes(target, "float32")


def tile_rows(target: Target, panel: int, rows: Size) -> int:
    """Of the taller tiles that cover some rows. The others have one fewer."""
    most = _TILE_ROWS[target.registers][panel // lanes(target)]
    return max(costs.even_part(rows, most), 2) if isinstance(rows, int) else most


def has_large_filters(target: Target, method: Algorithm) -> bool:
    return 4 * math.prod(method.shape) > target.l2_bytes // 2


def is_magnified(problem: Problem, layers_after: int, most_layers: int) -> bool:
    """Whether to sum as eager code does, channel by channel: a long chain magnifies its first links' rounding."""
    has_order = problem.filters[1] > 1 and math.prod(problem.filters[2:]) > 1
    is_early = most_layers > _LONG_CHAIN and layers_after > most_layers - 1 - _FIRST_LINKS
    return has_order and is_early and not problem.is_constant


def channels_first_cost(target: Target, problem: Problem) -> float:
    (count, *depth), last = problem.filters, problem.slides[-1]
    if (count, depth[0]) == (problem.groups, 1):
        idle = -last.length % lanes(target) / last.length if isinstance(last.length, int) else 0.2
        return problem.pixels * (1 + idle) / lanes(target) * count * (math.prod(depth) * 1.5 * last.stride + 8)
    gathering = _GATHERING * last.stride * problem.groups
    return problem.pixels / lanes(target) * math.prod(depth) * (count * _IDLE + gathering)


def product_cost(target: Target, problem: Problem, packing: Packing | None) -> float | None:
    """Of a convolution as a plain product with channels last, if its filters are rounded, or wide and pointwise."""
    count, channels, *taps = problem.filters
    if packing and problem.groups == 1:
        return _rounded_cost(target, problem, packing)
    if problem.groups != 1 or math.prod(taps) != 1 or min(count, channels) < _WIDE_PRODUCT:
        return None
    for slide, extent in zip(problem.slides, problem.extents, strict=True):
        rest = extent - slide.reach
        if slide.before != 0 or (rest < 0 if isinstance(rest, int) else slide.stride == 1):
            return None
    is_paired = target.has_idle_adders and min(count, channels) >= costs.WORTH_PAIRING[1]
    each = problem.pixels * (_PAIRED if is_paired else 1) + _PANELS[problem.is_constant]
    return count * channels / lanes(target) * each


def _rounded_cost(target: Target, problem: Problem, packing: Packing) -> float | None:
    if not all(slide.before in range(slide.dilation * (estimate(slide.taps) - 1) + 1) for slide in problem.slides):
        return None  # some windows are nothing but padding
    instruction, depth = best_instruction(target, packing, matrices=True), packing.blocks * packing.traits.block
    words = depth * STEPS / instruction.block * packing.words[0] * STRIP / instruction.lanes(target)
    is_copied = packing.depth != problem.filters[1] and problem.filters[1] % instruction.block != 0
    rounding = depth / lanes(target) * (_ROUNDING + _COPYING * is_copied)
    return problem.pixels * rounding + words * max(problem.pixels * _RATES[instruction.form], _STREAMING)


def best_method(target: Target, problem: Problem, layers_after: int) -> tuple[Algorithm, float]:
    """The quickest way with channels last, and its cost."""
    method = Algorithm(problem.filters, problem.groups, 1, is_packed=problem.is_constant)
    vectors = -(-problem.filters[0] // (method.panels[0] * lanes(target)))
    usual, widest = target.registers // 8, max(_TILE_ROWS[target.registers])
    if not method.is_depthwise and vectors > widest:
        vectors = min((usual, widest, usual - 1), key=lambda width: (width == 1, -vectors % width))
    method = method._replace(panel=vectors * lanes(target))
    choices = [(method, direct := _direct_cost(target, problem, method))]
    for side in _winograd_sides(problem):
        cost = _winograd_cost(target, problem, method._replace(side=side))
        is_accurate = problem.is_constant or layers_after <= _MOST_LAYERS_AFTER.get(
            (side, problem.slides[0].stride), layers_after
        )
        if is_accurate and cost + WINOGRAD_LEAST <= direct * _WINOGRAD_GAIN:
            choices.append((method._replace(side=side), cost))
    return min(choices, key=lambda choice: choice[1])


def _direct_cost(target: Target, problem: Problem, method: Algorithm) -> float:
    weights, is_large = math.prod(method.panels) / lanes(target), has_large_filters(target, method)
    if problem.is_constant:
        return weights * max(problem.pixels, _STREAMING)
    is_known = all(isinstance(slide.length, int) for slide in problem.slides)
    packing = _PACKING_FROM_MEMORY if is_large else _PACKING
    # Large filters mostly meet small images, so symbolic sizes are taken to be no larger than those.
    return weights * problem.pixels * (1 + packing / (problem.pixels if is_known or not is_large else 196))


def _winograd_sides(problem: Problem) -> Sequence[int]:
    kinds = {(slide.taps, slide.dilation, slide.stride) for slide in problem.slides}
    if len(problem.slides) != 2 or len(kinds) != 1 or problem.groups != 1:
        return ()
    ((taps, dilation, stride),) = kinds
    for slide, extent in zip(problem.slides, problem.extents, strict=True):
        after = slide.reach - slide.before - extent
        if slide.before not in range(TAPS) or (isinstance(after, int) and after >= TAPS):
            return ()  # a window of nothing but padding must give exactly 0
    return _SIDES.get(stride, ()) if (taps, dilation) == (TAPS, 1) else ()


class WinogradBlocks(NamedTuple):
    tiles: tuple[int, int, int]  # along the batch, down and across
    channels: int  # that are multiplied together
    keeps_filters: bool  # or else each block transforms them again, a few at a time
    has_small_filters: bool  # which stay in L2


def winograd_blocks(target: Target, method: Algorithm, space: Shape, stride: int) -> WinogradBlocks:
    """`space` is the batch, and then the windows along each axis."""
    points, (_, panels, _, channels, width) = len(transforms(method.side, stride).image) ** 2, method.panels
    batch, down, across = _tiles(space, method.side)
    is_small = 4 * points * panels * channels * width <= target.l2_bytes * 3 // 4
    is_reused = isinstance(volume(space), int) and batch * down * across > 2 * WINOGRAD_TILES[1]
    keeps_filters = method.is_packed or is_small or is_reused
    fitting = target.l2_bytes // ((16 if is_small else 8) * points * (channels + width))
    least, most = WINOGRAD_TILES
    room = min(max(fitting, least if is_small else 2 * least), most) if keeps_filters else most
    tiles: list[int] = []
    for count, length in zip((across, down, batch), reversed(space), strict=True):
        tiles.insert(0, costs.even_part(count, room + room // 8) if isinstance(length, int) or count == 1 else room)
        room = max(room // tiles[0], 1) if tiles[0] == count else 1
    if not keeps_filters and not isinstance(space[2], int):
        tiles = [1, 8, 8]
    each = channels if keeps_filters else divisor(channels, WINOGRAD_CHANNELS)
    return WinogradBlocks((tiles[0], tiles[1], tiles[2]), each, keeps_filters, is_small)


def _tiles(space: Shape, side: int) -> list[int]:
    return [space[0] if isinstance(space[0], int) else 1, *(-(-estimate(length) // side) for length in space[1:])]


def _winograd_cost(target: Target, problem: Problem, method: Algorithm) -> float:
    stride, space = problem.slides[0].stride, (problem.batch, *(slide.length for slide in problem.slides))
    points, (_, panels, _, channels, width) = len(transforms(method.side, stride).image) ** 2, method.panels
    blocks, tiles = winograd_blocks(target, method, space, stride), math.prod(_tiles(space, method.side))
    inputs, outputs = -(-channels // lanes(target)), panels * width // lanes(target)
    of_image, of_products, of_filters = _POINT_COSTS
    cost = points * tiles * (inputs * of_image + outputs * of_products)
    if method.is_packed:
        return cost + points * channels * outputs * max(tiles, _STREAMING)
    repeats = 1 if blocks.keeps_filters else -(-tiles // math.prod(blocks.tiles))
    preparing = repeats * (points * of_filters + TAPS**2 * _PACKING) + TAPS**2 * _STREAMING
    return cost + channels * outputs * (points * tiles + preparing)


def gradient_side(target: Target, space: Sequence[int], channels: int, filters: int) -> int:
    """The tile that is quickest for the gradient of 3 x 3 filters, or 0 for the direct way. Tiles must fit exactly."""
    batch, height, width = space
    weights, vectors = channels * filters / lanes(target), (channels + filters) / lanes(target)
    prices = {0: batch * height * width * TAPS**2 * weights * _WINOGRAD_GAIN - WINOGRAD_LEAST}
    for side in (side for side in _SIDES.get(1, ()) if height % side == width % side == 0):
        points, tiles = (side + TAPS - 1) ** 2, batch * height * width // side**2
        if 4 * points * tiles * (channels + filters) <= _MOST_TRANSFORMED:
            prices[side] = points * (tiles * weights + 2 * _STREAMING * (tiles * vectors + weights))
    return min(prices, key=prices.__getitem__)


def divisor(length: int, most: int) -> int:
    """A length near `most`, of whole vectors, that divides this one. If there is none, all of it."""
    return next((part for part in range(most, most // 2 - 1, -16) if length % part == 0), length)
