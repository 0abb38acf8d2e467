"""Dropout inside a region: eager's masks, eager's gradients, and eager's generator afterwards."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sot_executor.backends.native.dropout import _replayed
from sot_executor.paddle_abi import generator as masks

needs_twister = pytest.mark.skipif(not masks.is_available(), reason="only Paddle 3.3 has its masks drawn for it")


def leaf(*shape, dtype="float32"):
    x = paddle.randn(shape, dtype)
    x.stop_gradient = False
    return x


@needs_twister
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**31),
    counts=st.lists(st.integers(0, 700) | st.sampled_from([311, 312, 313, 624]), min_size=1, max_size=4),
    p=st.floats(1e-6, 0.999),
)
def test_masks_are_paddles(seed, counts, p):
    paddle.seed(seed)
    expected = [F.dropout(paddle.ones([n]), p).numpy() != 0 for n in counts], paddle.rand([3]).numpy()
    paddle.seed(seed)
    actual = [masks.draw_mask([n], masks.threshold_of(p)).numpy() for n in counts], paddle.rand([3]).numpy()
    np.testing.assert_equal(actual, expected)


@needs_twister
@pytest.mark.parametrize("p", [0.1, 0.3, 0.5, 0.7])
def test_the_threshold_is_paddles_to_the_last_bit_of_a_float(p):
    def untempered(word):
        for shift, bits in ((-43, -1), (37, 0xFFF7EEE000000000), (17, 0x71D67FFFEDA60000), (-29, 0x5555555555555555)):
            mixed = word
            for _ in range(4):
                word = mixed ^ (word << shift if shift > 0 else word >> -shift) & bits
        return word

    generator = paddle.base.core.default_cpu_generator()
    state = generator.get_state()
    words = [untempered(masks.threshold_of(p) + step) for step in (-1, 1)] * 156
    crafted = type(state).__new__(type(state))
    crafted.__setstate__((*state.__getstate__()[:3], list(" ".join(map(str, [*words, 0])).encode())))
    generator.set_state(crafted)
    assert (F.dropout(paddle.ones([2]), p) != 0).tolist() == [False, True]
    generator.set_state(state)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_draws_of_every_kind_keep_their_order_in_one_region(trained, dtype, dynamic):
    def function(x, w):
        x = F.dropout(x @ w, 0.3).tanh()
        F.dropout(x, 0.5)  # it draws, although nothing reads it
        x = F.dropout(x.T, 0.1, mode="downscale_in_infer") + paddle.rand([8, 1], dtype)
        return F.dropout(F.dropout(x, 0.4, axis=0), 0.2).sum(0)

    def scenario(f):
        leaves = [leaf(50, 8, dtype=dtype), leaf(8, 8, dtype=dtype)]
        out = f(*leaves)
        return out, paddle.grad(out, leaves), paddle.rand([2])

    tolerance = 1e-4 if dtype == "float32" else 1e-11
    trained(function, dynamic=dynamic).agrees(scenario, rtol=tolerance, atol=tolerance)


def test_what_is_dropped_is_zero_and_blocks_an_infinite_gradient_with_nan(trained):
    def scenario(f):
        x = paddle.to_tensor([math.nan, math.inf, 1.0] * 9, stop_gradient=False)
        out = f(x)
        return out, paddle.grad(out, x, paddle.full([27], math.inf))

    trained(lambda x: F.dropout(x, 0.5)).agrees(scenario)


def test_an_error_leaves_the_generator_where_eager_does(trained):
    def function(table, ids):
        return F.dropout(F.embedding(ids, F.dropout(table, 0.5)), 0.5)

    def scenario(f):
        good = f(leaf(5, 4), paddle.to_tensor([1, 2]))
        with pytest.raises(ValueError, match="embedding"):
            f(leaf(5, 4), paddle.to_tensor([1, 5]))
        return good, paddle.rand([2])

    trained(function).agrees(scenario)


def test_a_region_that_is_replayed_drops_the_same_elements(trained):
    def scenario(f):
        x, saved = leaf(40), []
        with paddle.autograd.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
            out = f(x)
        return out, paddle.grad(out, x), saved, paddle.rand([2])

    trained(lambda x: F.dropout(F.dropout(x, 0.5).sin(), 0.2)).agrees(scenario, compiled=False)


def test_dropout_beside_a_nested_gradient(trained):
    def function(x):
        return F.dropout(paddle.grad((x * x * x).sum(), x, create_graph=True)[0], 0.5)

    def scenario(f):
        x = leaf(40)
        return paddle.grad(f(x), x), paddle.rand([2])

    trained(function).agrees(scenario)


@needs_twister
@pytest.mark.parametrize("mode", ["upscale_in_train", "downgrade_in_infer"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_replaying_with_a_mask_gives_paddles_bits(mode, dtype):
    x = paddle.to_tensor([math.inf, math.nan, -0.7, 1.3] * 9, dtype, stop_gradient=False)

    def observed(dropout):
        paddle.seed(0)
        out = dropout()
        return out.numpy(), paddle.grad(out, x, x.detach().flip(0))[0].numpy()

    expected = observed(lambda: paddle._C_ops.dropout(x, None, 0.3, False, mode, 0, False))
    found = observed(lambda: _replayed(x, masks.draw_mask([36], masks.threshold_of(0.3)), 0.3, mode))
    np.testing.assert_equal(found, expected)
