"""A number that varies, and then leaves the range that an op accepts."""

import math

import paddle
import paddle.nn.functional as F
import pytest

import sot

FLOATS = [0.1, 0.2, 0.3, 1e39, 0.4, math.nan, -0.5, 0.0, 1e-50, 0.6]
INTS = [1, 2, 3, 300, 2**31, 4, 2**40, 2**63, -1, 5]
CALLS = {
    "full_like": (lambda x, v: paddle.full_like(x, v), FLOATS),
    "full_like of bytes": (lambda x, v: paddle.full_like(x, v, "int8"), INTS),
    "fill_": (lambda x, v: (x * 1).fill_(v), FLOATS),
    "clip": (lambda x, v: paddle._C_ops.clip(x, 0.05, v), FLOATS),
    "clip_by_norm": (lambda x, v: paddle._C_ops.clip_by_norm(x, v), FLOATS),
    "layer_norm": (lambda x, v: F.layer_norm(x, [2], epsilon=v / 1000), FLOATS),
    "tril": (lambda x, v: paddle.tril(x, v), INTS),
    "scale": (lambda x, v: paddle._C_ops.scale(x, v, 0.0, True), INTS),
    "comparison": (lambda x, v: x < v, INTS),
    "randint": (lambda x, v: paddle._C_ops.randint(0, v, [2], paddle.int64, paddle.CPUPlace()), INTS),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("before", ["write", "statistics"])
def test_the_error_is_eagers_with_the_effects_before_it_and_none_after(same_as_eager, name, before):
    call, numbers = CALLS[name]

    def scenario(jit):
        norm, first, last, log = paddle.nn.BatchNorm1D(2), paddle.zeros([1]), paddle.zeros([1]), []

        @jit
        def step(x, number):
            first.add_(x[0, :1]) if before == "write" else norm(x)
            log.append("before")
            call(x + paddle.rand([1]), number)  # the result is not used
            last.add_(x[0, :1])
            log.append("after")

        for number in numbers:
            try:
                step(paddle.to_tensor([[1.0, 2], [3, 5]]), number)
            except Exception as error:
                log.append(type(error))
        assert len(log) == 2 * len(numbers) and 0 < log.count("after") < len(numbers)
        return first, last, norm._mean, log, paddle.rand([1])

    same_as_eager(scenario, backend="replay")


SCHEDULES = {
    "Momentum": ("_momentum", {"grad_clip": paddle.nn.ClipGradByValue(1.0)}),
    "AdamW": ("_beta1", {"grad_clip": paddle.nn.ClipGradByNorm(1.0)}),
    "RMSProp": ("_rho", {}),
    "NAdam": ("_beta2", {}),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_optimizers_numbers_may_follow_a_schedule(name):
    def train(jit):
        paddle.seed(0)
        model, (attribute, options) = paddle.nn.Linear(3, 3), SCHEDULES[name]
        optimizer = getattr(paddle.optimizer, name)(0.01, parameters=model.parameters(), **options)

        @jit
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

        graphs = []
        for turn in range(8):
            setattr(optimizer, attribute, 0.95 - turn / 100)
            for limit in {"max", "clip_norm"} & set(dir(optimizer._grad_clip)):
                setattr(optimizer._grad_clip, limit, 0.5 - turn / 100)
            step(paddle.randn([2, 3]))
            graphs.append(sot.stats().graphs)
        return model.weight, graphs

    expected, _ = train(lambda function: function)
    weight, graphs = train(lambda function: sot.symbolic_translate(function, backend="replay"))
    assert paddle.allclose(weight, expected) and graphs[-1] == graphs[3]
