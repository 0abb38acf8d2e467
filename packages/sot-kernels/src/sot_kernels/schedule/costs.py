"""The cost model: every tuning constant, and the estimates that choose between schedules.

A choice depends on the target's vector width, registers and cache sizes, and never on its vendor. A symbolic size
counts as large, unless the choice is put off until the program runs.
"""

from __future__ import annotations

from typing import cast

from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import Size
from sot_kernels.target import Target

LINE_BYTES = 64

# Plain loops.
WIDEST_SHUFFLE = 4  # up to this stride, whole vectors are loaded and their lanes shuffled
FEW_TAPS = 5  # a reduced axis this short would leave most lanes idle
OVERLAPPING_TAPS = 16  # the same, for windows of stride 1, whose neighbours fill a vector at no cost
NARROW_TRANSPOSITION = 4  # an axis this short is not worth a square tile
SMALL_TRANSPOSITION = 4096  # elements that can be read across their rows without missing the cache
SUMMED_ROWS = 8  # a sum of columns reads this many rows side by side, which the hardware prefetcher can follow

# Loops over short rows.
SHORT_ROW = 64
MANY_SHORT_ROWS = 64
COST_OF_A_PASS = 8  # over memory, in the units of a primitive's cost

# Tiles of rows, on which several loops take turns.
ROW_TILE_ELEMENTS = 4096  # a few operands of this size fit in L1
SMALL_LOOP = 32768  # elements that stay in the cache without tiling

# Matrix products.
TILE_ROWS = 6
BLOCK_ROWS = 48  # of sums that wait in L1 for the epilogue
ROWS_WORTH_PACKING = 24  # fewer read the right operand too seldom to repay a copy
DEPTH_FOR_A_DOT_COLUMN = 32  # repays adding up the lanes of each sum
WORTH_SEARCHING = 64  # the least rows, columns and depth of a product that looks for rows of zeros
FAR_STRIDE, WORTH_TRANSPOSING = 512, 256  # the left operand's stride along the depth; the least depth and columns
NEAR_STRIDE = 15  # up to here, neighbouring steps of the depth share cache lines
FEW_FILTERS, L1_K_BLOCK = 64, 144  # with this few filters, packing patches into L2 costs more than it saves
PANELS_EACH, ROWS_EACH = 6, 32  # the least that is worth giving to a thread

# Winograd's inner product.
WORTH_PAIRING = 24, 160, 160  # the least rows, columns and depth
ROWS_FOR_TURNING = 48  # the least, if the right operand must be transposed before it is scaled
SPARSE_GRADIENT = 4  # if one row in this many is zero, leaving those out gains more
PAIRED_ROW_BLOCK, PAIRED_COLUMN_BLOCK = 264, 3072
_DEEPEST_PAIRED_BLOCK = 384  # more rows of a wide matrix would not fit in the sets of L2 that they share

# Products with few rows, which are bound by reading the right operand.
STREAMED_ROWS, DOT_ROWS = 32, 8
DEPTH_FOR_A_STREAMED_ROW = 4  # a shallower product is bound by writing its result
GEMV_ROWS = 2  # with more, each vector of the matrix meets too many sums in memory
STREAMS = 4  # that one core reads side by side, to have the most lines on their way

# Products with a packed matrix.
PACKED_ROWS = 240  # that go through all the panels before the next rows do
PACKED_SPAN = 1536  # columns whose sums wait for the epilogue, if one tile holds all the rows
PACKED_LEAD = 1536  # bytes by which that tile prefetches ahead of itself

# Attention.
WIDEST_HEAD = 256  # a deeper product takes long enough to hide the traffic of its result
FLASH_SCORES, FLASH_QUERIES = 8192, 11  # with no more, the separate loops are as quick, and quicker to compile
WIDEST_FLASH_HEAD = 128  # so that a tile's queries and sums stay in L1
KEY_BLOCK = 96  # keys whose scores wait in L1
KEY_TILE = 16  # keys of a cache that all the heads read before the next
LONG_CACHE = 128  # keys: with fewer, only a cache that must be copied is read in tiles
_CACHE_PARTS = 8  # the threads that can share one sample's cache
_BYTES_AHEAD = 8 << 10  # covers the latency of memory
_SHARED_CACHE = 32  # about how many times L2 the last level holds

# Depthwise convolutions.
STENCIL_ROWS = 8  # of windows that are summed together
TALLEST_STENCIL = 15
STENCIL_FILTERS = 4  # for each channel
STENCIL_BLOCK = 4096  # elements that wait in L1 for the epilogue

# Recurrences.
RECURRENCE_ROWS = 24  # that go through all their turns together
RECURRENCE_COLUMNS = 64  # times a power of two: the slices in which a turn reads its weights
RECURRENCE_SLICES = 8  # that fill L2
WEIGHTS_WORTH_DIVIDING = 1 << 17  # elements: with fewer, threads would wait longer in each turn than they work

# Prefetching for later steps.
LOOKAHEAD_WORK = 1 << 19  # the least work of a product that does so
LOOKAHEAD_BYTES = range(4 << 10, 512 << 10)  # the buffers that are worth it, and that L2 can hold until their turn

# Threads.
WORK_WORTH_WAKING = 1 << 21  # of a program: waking a thread takes some tens of microseconds
WORK_WORTH_DIVIDING = 1 << 16  # of a step, when the threads are awake
WORK_WORTH_A_PART = 1 << 20
PARTS_EACH = 4  # at most, for each thread
WIDEST_STRIP = 64  # elements that one pass of a loop's body covers

# Kernels that serve several sizes.
STEPS_WORTH_SHARING = 200  # of a program: with fewer, few kernels differ only in their sizes
WORK_WORTH_SHARING = 1 << 28  # with less, passing those sizes as arguments would show in the time of a run

_DEEPEST_K_BLOCK = 1024
# By a tile's vectors, and whether it reads through tables. Six rows of so few sums could not hide the latency.
_TALLER_TILES = {(1, False): 12, (1, True): 8, (2, True): 8}


def lanes(target: Target, dtype: str) -> int:
    return target.vector_bytes // DTYPES[dtype].itemsize


def panel_width(target: Target, dtype: str) -> int:
    """The columns of a product that are computed together: as many vectors as leave registers for six rows."""
    return lanes(target, dtype) * target.registers // 8


def tile_heights(target: Target, rows: Size, vectors: int, is_tabled: bool = False) -> tuple[int, ...]:
    """The rows of the register tiles that fill a block of this width, tallest first."""
    taller = _TALLER_TILES.get((vectors, is_tabled)) if vectors < target.registers // 8 else None
    is_known = isinstance(rows, int) and (taller or TILE_ROWS) % TILE_ROWS == 0
    rest = [cast(int, rows) % TILE_ROWS] if is_known else [4, 2, 1]
    return tuple(filter(None, [taller, TILE_ROWS, *rest]))


def unrolling(target: Target, rows: int, vectors: int) -> int:
    """Steps in a pass of a tile's loop. With few registers a step is short, and the loop's own instructions tell."""
    return 4 if target.registers <= 16 and vectors > 1 and rows * vectors >= 10 else 1


def swept_rows(target: Target) -> int:
    """The rows of a matrix of which registers hold two vectors each. They are read side by side, so not too many."""
    return min(8, target.registers // 2 - 2)


def streamed_sums(target: Target, dtype: str) -> int:
    """The sums of a product with few rows wait in L2, since whole rows of the matrix are fastest to read."""
    return max(2 * cached_elements(target, dtype), 2 * STREAMED_ROWS * WIDEST_STRIP)


def deepest_k_block(target: Target) -> int:
    """The rows of a packed panel, which takes at most a quarter of L2."""
    return min(_DEEPEST_K_BLOCK, target.l2_bytes // (4 * target.vector_bytes * target.registers // 8))


def paired_k_block(target: Target, lines: int) -> int:
    """The depth at which so many rows and columns take two thirds of L2."""
    return min(target.l2_bytes // (6 * lines), _DEEPEST_PAIRED_BLOCK)


def deepest_packed_block(target: Target) -> int:
    """The lines of each of four strips, which take a quarter of L2."""
    return target.l2_bytes // (16 * LINE_BYTES)


def attention_rows(target: Target, keys: Size) -> int:
    """The queries in a tile, whose scores take about a quarter of L2."""
    fitting = target.l2_bytes // (16 * keys) if isinstance(keys, int) else 24
    return min(max(fitting - fitting % 12, 12), BLOCK_ROWS)


def cache_parts(batch: Size) -> int:
    return max(1, _CACHE_PARTS // batch) if isinstance(batch, int) else 2


def keys_ahead(stride_bytes: int) -> int:
    return max(KEY_TILE, _BYTES_AHEAD // max(stride_bytes, LINE_BYTES))


def least_streamed_copy(target: Target, weight_bytes: int) -> int:
    """A copy is not worth caching if it is large, or if the weights evict it before the next call reads it."""
    return 1 if weight_bytes > _SHARED_CACHE * target.l2_bytes else target.l2_bytes


def padded_pitch(length: Size) -> Size:
    """Rows of this length start on cache lines, and those that are read together fall in different sets."""
    if not isinstance(length, int) or length < WIDEST_STRIP:
        return length
    return length + -length % 16 + 16 * (length % 256 == 0)


def even_part(length: int, most: int) -> int:
    """The length of the fewest equal parts, of at most this, that cover it."""
    return -(-length // -(-length // most))


def cached_elements(target: Target, dtype: str) -> int:
    """The size of an operand that stays in L2 beside the others."""
    return target.l2_bytes // (8 * DTYPES[dtype].itemsize)
