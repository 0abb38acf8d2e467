"""One of two processes: trains a translated model and an eager one under DataParallel, and compares gradients."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import sot
from sot_executor.paddle_abi import engine


def both_passes(model):
    model(paddle.randn([256, 8])).square().mean().backward()


def gradients(model, parameters, passes=both_passes):
    seen = []
    for step in range(4):
        paddle.seed(10 * step + dist.get_rank())
        passes(model)
        seen += [p.grad.numpy().copy() for p in parameters]
        model.clear_gradients()
    return seen


def main():
    dist.init_parallel_env()
    paddle.seed(0)
    net = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    alone, eager, inside, outside, whole = (copy.deepcopy(net) for _ in range(5))
    expected = gradients(paddle.DataParallel(eager), eager.parameters())
    assert not np.allclose(gradients(alone, alone.parameters())[0], expected[0]), "the ranks exchanged nothing"
    for model, layer, passes in (
        (paddle.DataParallel(sot.symbolic_translate(inside)), inside, both_passes),
        (sot.symbolic_translate(paddle.DataParallel(outside)), outside, both_passes),
        (paddle.DataParallel(whole), whole, sot.symbolic_translate(both_passes)),
    ):
        before = sot.stats().native_runs
        for got, want in zip(gradients(model, layer.parameters(), passes), expected, strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-6)
        assert sot.stats().native_runs > before or engine.pack_hook() is None


if __name__ == "__main__":
    main()
