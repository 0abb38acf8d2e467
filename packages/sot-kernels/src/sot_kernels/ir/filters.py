"""The filters of a channel-last convolution, in the order in which its kernel reads them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Algorithm(NamedTuple):
    """How a channel-last convolution is computed, which changes only its rounding."""

    shape: tuple[int, ...]  # of its filters: `[filters, channels / groups, *taps]`
    groups: int
    panel: int  # the filters that lie side by side. The last panel of a group is filled with zeros.
    side: int = 0  # of a tile of Winograd's algorithm, or 0 for the direct way
    is_packed: bool = False  # the operand is flat: the panels, and then any transformed filters

    @property
    def is_depthwise(self) -> bool:
        return self.shape[:2] == (self.groups, 1)

    @property
    def panels(self) -> tuple[int, int, int, int, int]:
        """Groups, panels, taps, channels and filters. Depthwise filters are the columns of a single group."""
        groups = 1 if self.is_depthwise else self.groups
        return groups, -(-self.shape[0] // (groups * self.panel)), math.prod(self.shape[2:]), self.shape[1], self.panel


def unpacked_filters(operand: NDArray[Any], method: Algorithm) -> NDArray[Any]:
    if not method.is_packed:
        return operand
    groups, count, *_, width = method.panels
    panels = operand[: math.prod(method.panels)].reshape(method.panels).transpose(0, 1, 4, 3, 2)
    return np.asarray(panels.reshape(groups, count * width, -1)[:, : method.shape[0] // groups]).reshape(method.shape)
