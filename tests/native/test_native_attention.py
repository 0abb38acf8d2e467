"""Attention as Paddle's users write it, beside eager code."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot


def spelt_out(q, k, v, mask, dropout=0.0):
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    weights = F.softmax(paddle.matmul(q, k, transpose_y=True) * 0.25 + mask)
    return (F.dropout(weights, dropout) @ v).transpose([0, 2, 1, 3]).flatten(2)


def causal(q, k, v, mask, dropout=0.0):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True).flatten(2)


def operands(length):
    paddle.seed(0)
    mask = paddle.where(paddle.arange(length) < paddle.to_tensor([[length], [90]]), 0.0, -1e4).astype("float32")
    return [*(paddle.randn([2, length, 2, 16]) for _ in range(3)), mask[:, None, None]]


@pytest.mark.parametrize("attend", [spelt_out, causal])
def test_inference_is_one_kernel_and_keeps_paddles_corners(attend):
    q, k, v, mask = operands(203)
    assert "Flash" in str(sot.explain(attend)(q, k, v, mask))
    fast, nowhere = sot.symbolic_translate(attend), paddle.full_like(mask, -np.inf)
    poisoned = k.clone()
    poisoned[1, 150] = np.nan
    for arguments in [(q, k, v, mask)] * 2 + [(q, poisoned, v, mask), (q, k, v, nowhere)]:
        np.testing.assert_allclose(fast(*arguments).numpy(), attend(*arguments).numpy(), rtol=1e-4, atol=1e-5)


def test_a_mask_may_be_made_from_the_nans_in_other_data():
    def attend(q, k, v, readings):
        return spelt_out(q, k, v, paddle.isnan(readings).astype("float32") * -1e9)

    fast, arguments = sot.symbolic_translate(attend), [*operands(99)[:3], paddle.randn([2, 2, 99, 99]).sqrt()]
    for _ in range(2):
        np.testing.assert_allclose(fast(*arguments).numpy(), attend(*arguments).numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("attend", "dropout"), [(spelt_out, 0.2), (causal, 0.0)])
def test_training_tiles_its_backward_pass_and_gives_eagers_gradients(attend, dropout):
    def step(function):
        *leaves, mask = operands(300)
        for leaf in leaves:
            leaf.stop_gradient = False
        result = function(*leaves, mask, dropout)
        result.sin().sum().backward()
        return [result.numpy(), *(leaf.grad.numpy() for leaf in leaves)]

    fast = sot.symbolic_translate(attend)
    step(fast)
    for got, want in zip(step(fast), step(attend), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    *leaves, mask = operands(300)
    for leaf in leaves:
        leaf.stop_gradient = False
    report = str(sot.explain(attend)(*leaves, mask, dropout))
    assert "backward: " in report
    assert "[2, 2, 300, 300]" not in "".join(line for line in report.splitlines() if "backward: " in line)
