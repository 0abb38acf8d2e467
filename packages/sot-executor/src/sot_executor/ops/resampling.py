"""Interpolation, sampling on a grid, and shuffles of pixels and channels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sot_executor.graph import Size, Sizes, Symbol, Var
from sot_executor.ops.registry import shape_of
from sot_executor.ops.shape_rules import Ints, Shape, agree, as_image, at_least, divided, image_of, require
from sot_executor.paddle_abi.version import PADDLE_3_2


def _scaled(size: int, scale: Any) -> int:
    return int(np.float32(size) * np.float32(scale) if PADDLE_3_2 else size * scale)


@functools.cache
def _scaler(scale: float) -> Callable[[int], int]:
    return functools.partial(_scaled, scale=scale)


@shape_of(
    "linear_interp bilinear_interp trilinear_interp nearest_interp bicubic_interp interp_antialias",
    "x; size_tensor size_tensors scale_tensor layout depth height width scales method align_corners align_mode",
    symbolic=True,
)
def interpolate(s: Sizes, x: Var, layout: str, scales: Sequence[Any], **others: Any) -> Shape:
    def scaled(size: Size, scale: Any) -> Size:
        if isinstance(scale, Symbol):
            return s.apply(_scaled, size, scale)
        require(type(scale) in (int, float))
        return size * int(scale) if scale == int(scale) else s.apply(_scaler(scale), size, least=0)

    require(others["scale_tensor"] is None)
    channels, sizes = image_of(x, layout)
    stated = [others[name] for name in ("depth", "height", "width")][-len(sizes) :]
    found = others["size_tensors"] or others["size_tensor"] or [*map(scaled, sizes, scales)] or stated
    return at_least(s, 1, as_image(x, layout, channels, found))


@shape_of("affine_grid", "theta; shape align_corners", symbolic=True)
def affine_grid(s: Sizes, theta: Var, shape: Ints) -> Shape:
    rank = len(at_least(s, 1, shape)) - 2
    agree(s, theta.shape, [shape[0], rank, rank + 1])
    return (shape[0], *shape[2:], rank)


@shape_of("grid_sample", "x grid; mode='bilinear' padding_mode='zeros' align_corners=True")
def grid_sample(s: Sizes, x: Var, grid: Var) -> Shape:
    agree(s, [grid.shape[0], grid.shape[-1]], [x.shape[0], len(x.shape) - 2])
    return (*x.shape[:2], *grid.shape[1:-1])


@shape_of("pixel_shuffle", "x; factor layout")
def pixel_shuffle(s: Sizes, x: Var, factor: int, layout: str) -> Shape:
    channels, sizes = image_of(x, layout)
    return as_image(x, layout, divided(s, channels, factor**2), [size * factor for size in sizes])


@shape_of("pixel_unshuffle", "x; factor layout")
def pixel_unshuffle(s: Sizes, x: Var, factor: int, layout: str) -> Shape:
    channels, sizes = image_of(x, layout)
    return as_image(x, layout, channels * factor**2, [divided(s, size, factor) for size in sizes])


@shape_of("channel_shuffle", "x; groups layout")
def channel_shuffle(s: Sizes, x: Var, groups: int, layout: str) -> Shape:
    divided(s, image_of(x, layout)[0], groups)
    return x.shape


@shape_of("temporal_shift", "x; segments ratio layout")
def temporal_shift(s: Sizes, x: Var, segments: int) -> Shape:
    divided(s, x.shape[0], segments)
    return x.shape
