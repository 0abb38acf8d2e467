"""Each rule gives what eager Paddle gives, on ordinary values and on awkward ones."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from sot_executor.paddle_abi.version import PADDLE_3_2

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -1.5, 0.25, 3.0, -7.0]
FLOATS = ["float32", "float64"]


def tensors(*arrays):
    return lambda: [paddle.to_tensor(array) for array in arrays]


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check_all_native(compiled, function, *arrays, **tolerances):
    subject = compiled(function)
    assert subject.check(tensors(*arrays), **tolerances) >= 1
    assert subject.replayed == []


OF_ONE_TENSOR = {
    "exact": lambda x: (x.abs(), x.sign(), x.floor(), x.ceil(), x.trunc(), x.round(), x.square(), x.reciprocal(), -x),
    "tests": lambda x: (x.isnan(), x.isinf(), x.isfinite(), x > 0.25, x == 0, x != 3, paddle.logical_not(x)),
    "numbers": lambda x: (x + 0.1, 0.1 - x, x - 0, x * -0.3, x / 0.3, 2 / x, x % 2, x // -2, x.scale(0.1, 0.2, False)),
    "powers": lambda x: (x**0, x**1, x**2, x**4, x**0.5, x**-0.5, x**1.5, x**0.1, x.pow(-1.7), 0.9**x),
    "logs": lambda x: (
        x.exp(),
        x.expm1(),
        x.log(),
        x.log1p(),
        x.sqrt(),
        x.rsqrt(),
        x.tanh(),
        x.erf(),
        x.sin(),
        x.cos(),
        x.atan(),
    ),
    "clamps": lambda x: (F.relu(x), F.relu6(x), F.leaky_relu(x, 0.1), F.hardtanh(x, -0.3, 0.7), x.clip(-0.1, 2)),
    "gates": lambda x: (F.sigmoid(x), F.silu(x), F.swish(x), F.hardswish(x), F.hardsigmoid(x), F.softsign(x)),
    "soft": lambda x: (F.softplus(x), F.softplus(x, 0.3, 0.5), F.elu(x, 0.3), F.mish(x), F.log_sigmoid(x)),
    "blends": lambda x: (F.prelu(x, x[:1]), paddle.lerp(x, x * 3, 0.3), paddle.lerp(x, x[::-1], 0.8), x.cumsum()),
    "casts": lambda x: [x.astype(dtype) for dtype in ("bool", "uint8", "int8", "int16", "int32", "int64")],
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", OF_ONE_TENSOR)
def test_functions_of_special_values(compiled, name, dtype):
    # Few elements, because Paddle's own vector code for some of these differs from its scalar code.
    for values in (SPECIAL[:3], SPECIAL[3:6], SPECIAL[6:9]):
        check_all_native(compiled, OF_ONE_TENSOR[name], np.array(values, dtype), rtol=None)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gelu(compiled, dtype):
    values = np.array([*SPECIAL, *np.linspace(-9, 9, 101)], dtype)
    check_all_native(compiled, lambda x: (F.gelu(x), F.gelu(x, True)), values, atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_operators_on_every_pair_of_special_values(compiled, dtype):
    def function(a, b):
        extremes = paddle.maximum(a, b), paddle.minimum(a, b), paddle.fmax(a, b), paddle.fmin(a, b)
        return a + b, a - b, a * b, a / b, a // b, a % b, a < b, a >= b, a == b, a != b, *extremes

    a, b = np.meshgrid(*[np.array(SPECIAL, dtype)] * 2)
    subject = compiled(function)
    assert subject.check(tensors(a, b), atol=1e-30) == 1


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_integers_wrap_and_round_down(compiled, dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min + 1, limits.max, limits.max // 2 + 1, 7, -7, 3, -1]).astype(dtype)

    def function(a, b):
        return a + b, a // b, a & b, a ^ b, ~a, a < b, a + 100, a * 3, 5 - a, a.astype("float32"), a / 2

    check_all_native(compiled, function, *np.meshgrid(values, values))


def test_operands_are_promoted_as_paddle_does(compiled):
    def function(single, double, whole):
        return single + double, single * double[0], whole * 0.5, whole > 1.5, whole / whole, whole[0] * single

    check_all_native(compiled, function, normal(3), normal(3, dtype="float64"), np.array([1, 2, 3]))


OF_A_BLOCK = {
    "sums": lambda x: (x.sum(), x.sum(axis=0), x.sum([0, 2], keepdim=True), x.mean(-1), (x > 0).sum(1), x.mean()),
    "extremes": lambda x: (x.max(), x.min(1), x.amax([0, 1]), (x > 2).any(1), (x > -2).all(), x.logsumexp(1)),
    "positions": lambda x: (x.argmax(), x.argmin(axis=1), x.argmax(axis=-1, keepdim=True), x.argmax(0, dtype="int32")),
    "softmax": lambda x: (F.softmax(x), F.softmax(x * 50, 0), F.log_softmax(x, 1), F.log_softmax(x * 50)),
    "joins": lambda x: (paddle.concat([x, -x], 1) * 2, paddle.stack([x, x + 1], -1), x.chunk(2, 1), x.split([1, -1])),
    "copies": lambda x: (x[:, :1].expand([2, 3, 4, 19]), x.tile([2, 1]), x.clone(), x.flip([0, 2])),
    "masks": lambda x: (x.triu(1), x.tril(-1), paddle.where(x > 0, x, -x), x.masked_fill(x < 0, 2.0)),
    "creation": lambda x: (paddle.zeros_like(x), paddle.full([2], 0.1, x.dtype), paddle.arange(2, 11, 3), x.numel()),
    "others": lambda x: (x.prod(0), x[0, 0].prod(), paddle.unstack(x, 1), x[:1].expand_as(x)),
    "losses": lambda x: (F.mse_loss(x, x * 2), paddle.add_n([x, x * x, x])),
    "running sums": lambda x: (x.cumsum(), x.cumsum(0), x.cumsum(-1), (x > 0).astype("int64").cumsum(1)),
    "lengths": lambda x: (F.normalize(x), x.norm(p=1, axis=0), x.norm(), paddle.linalg.norm(x, "fro", [0, 2])),
    "moves": lambda x: (x.roll([1, -5], [0, 2]), x.repeat_interleave(2, 1), F.channel_shuffle(x[None], 3) + 1),
    "picks": lambda x: (x.take_along_axis(x.argmax(1, keepdim=True), 1), x[0] * paddle.arange(1, 39, 2, "float32")),
    "grids": lambda x: (paddle.meshgrid(x[0, 0], x[:, 0, 0], x[0, 0, 0]), paddle.shape(x), paddle.shape(x[0, 0])),
    "einsum": lambda x: (paddle.einsum("bqd,bkd->bkq", x, x), paddle.einsum("abc,dbc->da", x, x[1:])),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None] * 2, x[None], is_causal=True),
    "padding": lambda x: F.pad(x, [0, 1, 2, 0, 1, 1], value=0.5),
    "slices": lambda x: (x[1] * 2, x[:, -1, ::3] * 2, x[None, ..., 2:100] * 2, x[::-1, 1:, -5:-1] * 2, x[0, 0, 0] * 2),
    "reshapes": lambda x: (x.transpose([2, 0, 1]).reshape([-1, 4]) + 1, x[:, 1:].flatten(1) + 1, x.unbind(1)[2] + 1),
}


@pytest.mark.parametrize("name", OF_A_BLOCK)
def test_reductions_and_rearrangements(compiled, name):
    if name == "attention" and PADDLE_3_2:
        pytest.skip("eager code has no causal attention on the CPU there")
    check_all_native(compiled, OF_A_BLOCK[name], normal(3, 4, 19), atol=2e-5)


def test_argmax_ignores_nan(compiled):
    rows = np.array([[math.nan, 1, 0], [5, math.nan, 7], [math.nan] * 3, [-math.inf] * 3, [2, 2, 2]], "float32")
    check_all_native(
        compiled, lambda x: (x.argmax(1), x.argmin(1), x.max(1), x.min(0), x.amax(1), x.amin(0), x.amax()), rows
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_and_norms(compiled, dtype):
    def function(x, w, v):
        products = F.linear(x, w, v), F.linear(x[0, 0], w), x @ v, v @ w, v @ v, paddle.matmul(x, x, transpose_y=True)
        channels = x.transpose([0, 2, 1])
        norms = F.layer_norm(x, [20], v, v), F.layer_norm(x, [7, 20]), F.batch_norm(channels, v, v * v + 1, v, v)
        groups = F.group_norm(channels, 5, weight=v, bias=v), F.instance_norm(channels, weight=v, bias=v)
        groups += F.prelu(channels, v), F.prelu(x, v, "NLC"), paddle._C_ops.swiglu(x, x + 1)
        dropouts = [F.dropout(x, 0.3, training=False, mode=mode) for mode in ("upscale_in_train", "downscale_in_infer")]
        return products, norms, groups, paddle.matmul(w, channels, True), dropouts

    arrays = normal(2, 7, 20, dtype=dtype), normal(20, 20, dtype=dtype), normal(20, dtype=dtype)
    check_all_native(compiled, function, *arrays, atol=200 * np.finfo(dtype).eps)


def test_aliases_of_keywords_give_the_same_answers(compiled):
    def function(x):
        return paddle.sum(input=x + 1, dim=0), paddle.matmul(input=x, other=x.T), paddle.argmax(input=x, dim=1) * 2

    assert compiled(function).check(tensors(normal(3, 4)), atol=1e-6) >= 1


def test_lookups(compiled):
    def function(table, ids):
        picked = table[ids - 2], table[:, ids], paddle.gather(table, ids[0] - 1), paddle.index_select(table, ids[1], 1)
        picked += paddle.gather_nd(table, ids.T - 2), paddle.gather_nd(table, ids[0, :1].astype("int32"))
        return F.embedding(ids, table), F.embedding(ids, table, padding_idx=1), F.one_hot(ids, 6), picked

    check_all_native(compiled, function, normal(5, 20), np.array([[0, 4, 1], [1, 3, 2]]))


def test_one_hot_with_a_varying_number_of_classes(compiled):
    subject = compiled(lambda x: F.one_hot(x.argmax(1), x.shape[1]), dynamic=True)
    assert [subject.check(tensors(normal(3, classes))) for classes in (4, 21)] == [1, 1]
    assert (subject.graphs, subject.replayed) == (1, [])


@pytest.mark.parametrize("dtype", FLOATS)
def test_cross_entropy_of_chances(compiled, dtype):
    def function(x, label):
        return F.binary_cross_entropy(x, label, reduction="none")

    grid = np.meshgrid(np.array([0, 1, 0.3, 1e-30, 0.999], dtype), np.array([0, 1, 0.2, 2, math.nan], dtype))
    check_all_native(compiled, function, *grid, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: F.binary_cross_entropy(x, x), [0.5], [[-0.1], [1.1], [math.nan]]),
        (lambda x: paddle.gather_nd(paddle.ones([2, 3]), x), [[1, 2]], [[[0, 3]], [[-3, 0]], [[2, -3]]]),
    ],
)
def test_paddle_raises_for_data_out_of_range(compiled, function, good, bad):
    subject = compiled(function)
    assert subject.check(tensors(np.array(good))) == 1
    for data in bad:
        with pytest.raises(ValueError, match="InvalidArgument"):
            subject.fast(paddle.to_tensor(np.array(data)))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: (x + 1).cumprod(0) * 2, "cumprod"),
        (lambda x: (x + 1).astype("float16").astype("float32") * 2, "cast"),
        (lambda x: paddle.round(x + 1, decimals=1) * 2, "round"),
        (lambda x: (x + 1).logcumsumexp(0) * 2, "logcumsumexp"),
    ],
)
def test_what_is_not_understood_is_replayed_between_regions(compiled, function, op):
    subject = compiled(function)
    assert subject.check(tensors(normal(6))) == 2
    assert set(subject.replayed) == set(op.split())


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: (x + 1).sum() * paddle.full([2], 1, "bfloat16").astype("float32"), "full cast"),
        (lambda x: (x + 1) * x.cumprod(0), "cumprod"),
        (lambda x: paddle.where(x > 0, 0.0, -9.0) * 2, "Tensor"),
    ],
)
def test_what_needs_nothing_from_a_region_is_replayed_ahead_of_it(compiled, function, op):
    subject = compiled(function)
    assert subject.check(tensors(normal(6))) == 1
    assert set(subject.replayed) <= set(op.split())


def test_steps_that_are_not_whole_are_left_to_paddle(compiled):
    subject = compiled(lambda x: (x + 1).sum() * paddle.arange(0, 1, 0.1))
    assert (subject.check(tensors(normal(6))), subject.replayed) == (2, ["arange"])


def test_nothing_is_replayed_ahead_of_a_write_to_its_operand(compiled):
    def function(x):
        alias = x[1:].cumprod(0), x.as_strided([2], [2])
        x.scale_(2.0)
        return alias[1].cumprod(0), x.cumprod(0)

    compiled(function).check(tensors(normal(6)))


@pytest.mark.parametrize("has_accelerator", [False, True])
def test_auto_cast_does_not_end_a_region(compiled, monkeypatch, has_accelerator):
    monkeypatch.setattr("sot_executor.capture.recording.modes._HAS_ACCELERATOR", has_accelerator)

    def function(x):
        y = x * 2
        with paddle.amp.auto_cast(False, custom_white_list=["softmax"]):
            y = F.softmax(y)
        return y + 1

    lists = paddle.base.core._get_amp_op_list()
    assert compiled(function).check(tensors(normal(6))) == 1
    assert paddle.base.core._get_amp_op_list() == lists


@pytest.mark.parametrize("dtype", FLOATS)
def test_adding_by_index_and_smoothing_labels(compiled, dtype):
    def function(x, index):
        return paddle.index_add(x, index, 0, x * 2), paddle.scatter_nd_add(x, index[:, None], x), F.label_smooth(x)

    check_all_native(compiled, function, normal(4, 7, dtype=dtype), np.array([3, 1, 3, 3]))


LOSSES = {
    "weighted binary": lambda x, y: F.binary_cross_entropy_with_logits(x, y, None, "none", y.abs()),
    "huber": lambda x, y: F.smooth_l1_loss(x, y, "none", 0.3),
    "divergence": lambda x, y: (F.kl_div(x, y, "none"), F.kl_div(x, y, "none", log_target=True)),
    "likelihood": lambda x, y: F.nll_loss(x, y.argmax(1), y[0].abs(), 2, "none"),
    "total likelihood": lambda x, y: [F.nll_loss(x, y.argmax(1), y[0].abs(), reduction=how) for how in ("sum", "mean")],
    "samples": lambda x, y: paddle.index_sample(x, (y > 0).astype("int64")),
    "shuffles": lambda x, y: F.pixel_unshuffle(F.pixel_shuffle(x.reshape([1, 4, 3, 3]), 2), 3) + 1,
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_their_helpers(compiled, name, dtype):
    x = normal(6, 6, dtype=dtype)
    check_all_native(compiled, LOSSES[name], x * 4, x[::-1].copy(), atol=30 * np.finfo(dtype).eps)
