"""Norms over a batch, a layer, groups of channels or a weight."""

from __future__ import annotations

from typing import Any

from sot_executor.graph import Sizes, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import Ints, Shape, agree, image_of, like_x, require, shapes_in

define("renorm", "x order axis limit", like_x)
define("spectral_norm", "x u v")


def _running_statistics(mean: Var, variance: Var, is_test: bool, trainable_statistics: bool) -> list[Var]:
    return [] if is_test is True and trainable_statistics is False else [mean, variance]


@shape_of(
    "batch_norm",
    "x mean variance scale bias; is_test momentum epsilon layout use_global_stats trainable_statistics",
    view=True,
    writes=_running_statistics,
    unversioned=True,
    statistics=True,
)
@shape_of("group_norm", "x scale bias; epsilon groups layout")
@shape_of("instance_norm", "x scale bias; epsilon")
@shape_of("affine_channel", "x scale bias; layout")
def by_channel(s: Sizes, x: Var, layout: str = "NCHW", **others: Any) -> Shape:
    channels = s.static(image_of(x, layout)[0])
    require(all(s.equal(shape[0], channels) for shape in shapes_in(*others.values())))
    return x.shape


@shape_of("layer_norm", "x scale bias; epsilon first_axis")
def layer_norm(s: Sizes, x: Var, scale: Var | None, bias: Var | None, first_axis: int) -> Shape:
    require(all(s.equal(product(x.shape[first_axis:]), product(shape)) for shape in shapes_in(scale, bias)))
    return x.shape


@shape_of("rms_norm", "x scale; sizes epsilon")
def rms_norm(s: Sizes, x: Var, scale: Var | None, sizes: Ints) -> Shape:
    for shape in (x.shape[-len(sizes) :], *shapes_in(scale)):
        agree(s, shape, sizes)
    return x.shape
