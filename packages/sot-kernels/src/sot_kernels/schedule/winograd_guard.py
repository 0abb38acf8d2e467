"""Whether the operands of one run suit Winograd's algorithm, so that it differs from the direct way only by rounding.

It adds terms that cancel. So it spreads an infinity or an outlier's rounding error over a whole tile, and it leaves
noise where the direct way is exact: in counts, under masked taps, and in windows of nothing but zeros.
"""

from __future__ import annotations

from sot_kernels.ir.composites import everywhere
from sot_kernels.ir.constants import ancestry
from sot_kernels.ir.sizes import estimate, volume
from sot_kernels.ir.values import Value, apply, cast, equal, reduce, reshape

_OUTLYING_ELEMENT, _OUTLYING_PIXEL = 2048, 128  # times the mean magnitude of the others
_LARGEST = 1e9  # magnitude, so that no transform can overflow
_GRID, _MOST_ON_GRID = 16, 1 / 16  # a filter with more multiples of 1/16, such as zeros and ones, was not just learnt


def suits_winograd(image: Value, filters: Value, is_local: bool) -> Value:
    """A bool scalar. If each result of a tile `is_local` to its own window, then one of zeros gives exactly 0."""
    rows = reshape(filters, (filters.shape[0], volume(filters.shape[1:])))
    on_grid = reduce("add", cast(equal(apply("rint", rows * _GRID), rows * _GRID), rows.dtype), [1])
    # Rounding to fewer bits makes zeros of small weights, and promises no exact result.
    are_rounded = any(value.op == "unpack" for value in ancestry([filters]))
    most = estimate(rows.shape[1]) * (1 if are_rounded else _MOST_ON_GRID)
    are_learnt = everywhere((on_grid <= most) & (reduce("add", abs(rows), [1]) <= _LARGEST))
    if is_local:
        return are_learnt & _is_even(abs(image), _OUTLYING_ELEMENT)
    norms = apply("sqrt", reduce("add", image * image, [3]))
    return are_learnt & _is_even(norms, _OUTLYING_PIXEL) & everywhere(norms > 0)


def _is_even(magnitudes: Value, limit: int) -> Value:
    """Rows are reduced first, which threads can share."""
    peak, total = (reduce(how, reduce(how, magnitudes, [2, 3]), [0, 1]) for how in ("max", "add"))
    return reshape((peak <= (total - peak) / magnitudes.size * limit) & (peak <= _LARGEST), ())
