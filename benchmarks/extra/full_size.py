"""Models at the sizes that are deployed, so that tuning does not favour the small ones of the suite."""

from __future__ import annotations

import paddle
from bench import Jit, Workload, workload
from paddle import nn
from paddle.vision import models


def infer(model: nn.Layer, jit: Jit, shape: list[int]) -> Workload:
    """One input, since a step is long. Batch norms get real statistics first, or activations would vanish."""
    norms = [layer for layer in model.sublayers() if isinstance(layer, nn.BatchNorm2D)]
    for norm in norms:
        norm._momentum = 0.0
    if norms:
        paddle.no_grad()(model)(paddle.randn([2, *shape[1:]]))
    model.eval()
    return Workload(paddle.no_grad()(jit(model)), [(paddle.randn(shape),)], model.state_dict())


@workload("models")
def bert_base_layer(jit: Jit) -> Workload:
    """One encoder layer of BERT-base, on eight sequences of 128 tokens."""
    return infer(nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0, activation="gelu"), jit, [8, 128, 768])


@workload("models")
def resnet18_224(jit: Jit) -> Workload:
    """Classify one 224 x 224 image."""
    return infer(models.resnet18(), jit, [1, 3, 224, 224])


@workload("models")
def resnet50_224(jit: Jit) -> Workload:
    """Classify one 224 x 224 image."""
    return infer(models.resnet50(), jit, [1, 3, 224, 224])


@workload("models")
def resnet18_batch32(jit: Jit) -> Workload:
    """Classify thirty-two 128 x 128 images."""
    return infer(models.resnet18(), jit, [32, 3, 128, 128])
