"""Ops that write, fail, or share more than their data."""

import logging

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


@pytest.mark.parametrize(
    ("refuse", "good", "bad"),
    [
        (lambda x, low: x.clip(low, 1.0), (0.1, 0.2, 0.3), 2.0),
        (lambda x, low: x.clip(paddle.to_tensor(low) * x[0] / x[0], 1.0), (0.1, 0.2, 0.3), 2.0),
        (lambda x, count: x.astype("int64") // count, (1, 2, 3), 0),
        (lambda x, at: x[at], (0, 1, 2), 7),
        (lambda x, k: x.topk(k), (1, 2, 3), 9),
        (lambda x, at: x.gather(paddle.to_tensor([at])), (0, 1, 2), 7),
        (lambda x, size: x.reshape([size, -1]), (1, 2, 4), 3),
    ],
)
def test_a_write_before_a_failure_happens_once(same_as_eager, refuse, good, bad):
    def scenario(jit):
        step, x = jit(lambda x, number: refuse(x.scale_(2.0), number)), paddle.ones([4])
        return [attempt(step, x, number) for number in (*good, bad, *good)], x

    same_as_eager(scenario)


def test_a_write_that_fails_halfway_does_that_half_once(same_as_eager):
    def scenario(jit):
        add, x = jit(lambda x, at: x.scatter_(at, paddle.ones([2]), overwrite=False)), paddle.ones([3])
        put = jit(lambda x, at: x.index_add_(at, 0, paddle.ones([2])))
        return [attempt(f, x, paddle.to_tensor(at)) for f in (add, put) for at in ([0, 1], [0, 1], [0, 9])], x

    same_as_eager(scenario, fullgraph=True)


@pytest.mark.parametrize("alias", [lambda x: x.detach(), lambda x: x.data], ids=["detach", "data"])
def test_a_shape_that_is_changed_through_an_alias(same_as_eager, alias):
    def change(x):
        y = x * 2
        alias(y).cast_("float64")
        alias(y).reshape_([-1])
        return y.shape, str(y.dtype), y + 1

    same_as_eager(lambda jit: [jit(change)(paddle.ones([2, 3])) for _ in range(2)])


def test_a_dtype_is_changed_in_place_only_where_paddle_can(same_as_eager):
    def scenario(jit):
        widen, seen = jit(lambda x: x.cast_("float64").dtype.name), []
        for x in (paddle.ones([2, 2]), paddle.ones([2, 2]), paddle.ones([2, 2]).T):
            seen.append(attempt(widen, x))
        return seen

    same_as_eager(scenario)


def test_known_contents_are_forgotten_when_a_view_is_written(same_as_eager):
    def overwrite(x, count):
        sizes = paddle.shape(x) + 0
        sizes[:1].add_(count)
        return sizes.tolist()

    same_as_eager(lambda jit: [jit(overwrite)(paddle.ones([2, 3]), paddle.to_tensor([n])) for n in (1, 2, 3)])


def test_sizes_in_a_tensor_survive_a_write_to_another(same_as_eager):
    def fill(x):
        sizes = paddle.shape(x)
        x.scale_(2.0)
        return paddle.zeros(sizes)

    same_as_eager(lambda jit: [jit(fill)(paddle.ones([n, 3])) for n in (1, 2, 3)], fullgraph=True)


def test_contiguity_is_guarded_where_it_is_read(same_as_eager):
    def layout(x):
        return x.is_contiguous(), x.strides, x[1:].is_contiguous(), x.T.strides, (x + 1).is_contiguous()

    def scenario(jit):
        square = paddle.ones([3, 3])
        return [jit(layout)(x) for x in (square, square.T, square, paddle.ones([3, 6])[:, ::2])]

    same_as_eager(scenario, fullgraph=True)


def test_indexing_a_transposed_input_says_nothing_about_other_layouts(same_as_eager):
    def scenario(jit):
        columns, base = jit(lambda x, at: list(x[:, at].shape)), paddle.ones([4, 3])
        return [columns(x, paddle.to_tensor([1, 2])) for x in (base.T, paddle.ones([3, 4]), base.T)]

    same_as_eager(scenario, fullgraph=True)


def test_a_logger_is_silent_only_while_it_is_disabled(caplog):
    logger = logging.getLogger("model")
    step = sot.symbolic_translate(lambda x: logger.debug("step") or x + 1)
    step(paddle.ones([1]))
    assert sot.stats().graph_breaks == 0
    with caplog.at_level(logging.DEBUG, "model"):
        step(paddle.ones([1]))
    assert caplog.messages == ["step"]


def decode(token, cache, position):
    cache = paddle.concat([cache, token * (1.0 / (position + 1))], axis=1)
    mask = paddle.triu(paddle.full([1, cache.shape[1]], -1e9), position + 1)
    return F.softmax(paddle.einsum("bqd,bkd->bqk", token, cache) + mask) @ cache[:, : position + 2], cache


def test_a_growing_cache_settles(same_as_eager):
    def scenario(jit):
        cache, seen = paddle.randn([2, 1, 4]), []
        for position in range(12):
            result, cache = jit(decode)(paddle.randn([2, 1, 4]), cache, position)
            seen.append(result)
        return seen

    assert same_as_eager(scenario, fullgraph=True).translations <= 3


def test_numpy_numbers_that_vary_settle(same_as_eager):
    def scenario(jit):
        step = jit(lambda x, rate, count: x.tile([count]) * rate / np.sqrt(count) + (rate * 2).item())
        return [step(paddle.ones([2]), np.float32(n / 7), np.int64(n)) for n in range(1, 9)]

    assert same_as_eager(scenario, fullgraph=True).translations <= 3
