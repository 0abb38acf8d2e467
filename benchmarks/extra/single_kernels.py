"""Calls that each meet one limit of the machine: arithmetic, memory, or the cost of a call itself."""

from __future__ import annotations

from collections.abc import Callable

import paddle
import paddle.nn.functional as F
from bench import Jit, Workload, workload
from paddle import Tensor
from report.cases import CHANNELS, GEMM_SIDE, IMAGE_SIDE, IMAGES, STREAMED


def call(jit: Jit, function: Callable[..., Tensor], *shapes: list[int]) -> Workload:
    return Workload(jit(function), [tuple(map(paddle.randn, shapes))])


@workload("overhead")
def add_one(jit: Jit) -> Workload:
    """Next to no work."""
    return call(jit, lambda x: x + 1, [8])


@workload("models")
def gemm(jit: Jit) -> Workload:
    """A product of square matrices."""
    return call(jit, lambda a, b: a @ b, [GEMM_SIDE] * 2, [GEMM_SIDE] * 2)


@workload("models")
def convolution(jit: Jit) -> Workload:
    """A 3 x 3 convolution from the middle of a ResNet."""
    images, filters = [IMAGES, CHANNELS, IMAGE_SIDE, IMAGE_SIDE], [CHANNELS, CHANNELS, 3, 3]
    return call(jit, lambda x, weight: F.conv2d(x, weight, padding=1), images, filters)


@workload("fusion")
def bias_gelu(jit: Jit) -> Workload:
    """An elementwise loop over more than the caches hold."""
    return call(jit, lambda x, bias: x + F.gelu(x + bias), STREAMED, STREAMED[1:])


@workload("fusion")
def rms_norm(jit: Jit) -> Workload:
    """A reduction and the loop that uses it, over more than the caches hold."""

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return x * paddle.rsqrt((x * x).mean(axis=-1, keepdim=True) + 1e-6) * weight

    return call(jit, norm, STREAMED, STREAMED[1:])
