"""Dropout's masks, taken from Paddle's default generator as its own kernel takes them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle

from sot_executor.paddle_abi import _native, bridge

_CPU = paddle.CPUPlace()


@functools.cache
def is_available() -> bool:
    """Whether masks can be drawn, and a gradient be attached to what is computed from one."""
    return bridge.is_available() and _native.load_generator()


def draw_mask(shape: list[int], threshold: int) -> Any:
    """True where an element is kept."""
    mask: Any = paddle._C_ops.empty(shape, paddle.bool, _CPU)
    if count := mask._numel():
        _native.fill_mask(mask.data_ptr(), count, threshold)
    return mask


def threshold_of(p: float) -> int:
    """The least word of the generator that, rounded to a `float32` fraction, is not below `p`."""
    least = np.float32(p)
    return int((float(least) + float(np.nextafter(least, np.float32(0)))) * 2**63)
