"""Boxes, anchors and regions of interest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_executor.graph import Sizes, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import COUNT, Ints, Shape, like_x

define("nms", "x; threshold", lambda s: (COUNT,), data_dependent_axis=0)
define("multiclass_nms3 matrix_nms generate_proposals distribute_fpn_proposals", "x", data_dependent_axis=0)
define("box_clip", "x image_sizes", like_x, fallible=True)
define("yolo_loss", "x", lambda s, x: x.shape[:1], fallible=True)


@shape_of("roi_align roi_pool", "x boxes counts; height width", fallible=True)
@shape_of("psroi_pool", "x boxes counts; height width channels", fallible=True)
def regions(s: Sizes, x: Var, boxes: Var, height: int, width: int, channels: int = 0) -> Shape:
    return (boxes.shape[0], channels or x.shape[1], height, width)


@shape_of("box_coder", "priors variances x; direction", fallible=True)
def box_coder(s: Sizes, priors: Var, x: Var, direction: str) -> Shape:
    return (x.shape[0], priors.shape[0], 4) if direction == "encode_center_size" else x.shape


@shape_of("yolo_box", "x image_sizes; anchors classes", fallible=True)
def yolo_box(s: Sizes, x: Var, anchors: Ints, classes: int) -> list[Shape]:
    count = len(anchors) // 2 * product(x.shape[2:])
    return [(x.shape[0], count, 4), (x.shape[0], count, classes)]


@shape_of("prior_box", "x image; min_sizes max_sizes ratios variances flip", fallible=True)
def prior_box(s: Sizes, x: Var, min_sizes: Any, max_sizes: Any, ratios: Sequence[float], flip: bool) -> list[Shape]:
    distinct = {round(each, 6) for ratio in (1, *ratios) for each in ((ratio, 1 / ratio) if flip else (ratio,))}
    return [(*x.shape[2:], len(distinct) * len(min_sizes) + len(max_sizes), 4)] * 2
