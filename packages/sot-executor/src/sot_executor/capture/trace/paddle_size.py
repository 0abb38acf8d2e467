"""The class of `Tensor.shape`."""

from __future__ import annotations

import math
from typing import Any

import paddle


class _Unused(list[int]):
    """Stands in tables for `paddle.Size` where Paddle is older than 3.3, and shapes are plain lists."""

    def numel(self) -> int:
        return math.prod(self)


Size: Any = getattr(paddle, "Size", _Unused)
SHAPES_ARE_LISTS = Size is _Unused
