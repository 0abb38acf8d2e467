"""Each op's compiled gradient against Paddle's: its values, its kinks, and the tensors that it needs unchanged."""

import itertools
import math
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from sot_executor.paddle_abi import engine

KINKS = [0.0, 1.0, -1.0, 0.5, 3.0, -3.0, 6.0, 25.0, -100.0, 100.0, math.nan, math.inf, -math.inf]
LABELS = paddle.to_tensor([2, -100, 0, 3])
FIRST_IGNORED = LABELS.roll(-1)  # for any other, Paddle's `nll_loss` writes past the end of a total
INDEX = paddle.to_tensor([2, 0, 2, 3, 2, 0])
M = (4, 4)
PADDINGS = ("constant", "reflect", "replicate", "circular")

BY_INDEX = {
    "embedding": lambda x, i: F.embedding(i.reshape([2, 3]), x),
    "padded embedding": lambda x, i: F.embedding(i, x, padding_idx=-2),
    "gather": paddle.gather,
    "gather columns": lambda x, i: paddle.gather(x, i, 1),
    "index_select": lambda x, i: paddle.index_select(x, i, 1),
    "take_along_axis": lambda x, i: paddle.take_along_axis(x, i.reshape([6, 1]).tile([1, 4]), 0),
    "index_sample": lambda x, i: paddle.index_sample(x[:2], i.reshape([2, 3])),
    "index_add": lambda x, i: paddle.index_add(x, i, 1, x[:, :3].tile([1, 2])),
    "scatter_nd_add": lambda x, i: paddle.scatter_nd_add(x, i.reshape([3, 2]), x[0, :3] * 2),
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[1:, i.reshape([3, 2])],
}
OF_ONE = {
    **{name: getattr(paddle, name) for name in "exp expm1 log log1p sqrt rsqrt reciprocal square tanh erf".split()},
    **{name: getattr(paddle, name) for name in "sin cos atan abs floor ceil sign".split()},
    **{name: getattr(F, name) for name in "sigmoid silu swish relu relu6 hardswish softsign gelu leaky_relu".split()},
    **{name: getattr(F, name) for name in "elu hardtanh hardsigmoid softplus mish log_sigmoid".split()},
    "tanh gelu": lambda x: F.gelu(x, approximate=True),
    "clip": lambda x: x.clip(0.0, 1.0),
    "x ** 2": lambda x: x**2,
    "x ** 0.5": lambda x: x**0.5,
    "x ** 2.5": lambda x: x**2.5,
    "x ** 1.5": lambda x: x**1.5,
    "x ** 1": lambda x: x**1,
    "scaled": lambda x: 3 - (x * 2 + 1) / 4,
    "2-norms": lambda x: paddle.linalg.vector_norm(x.unsqueeze(1), 2, 1),
    "1-norms": lambda x: paddle.linalg.vector_norm(x.unsqueeze(1), 1, 1),
    "prelu": lambda x: F.prelu(x.unsqueeze(0), paddle.full([1], 0.25)),
    "swiglu": lambda x: paddle._C_ops.swiglu(x, paddle.ones_like(x)),
    "2 / x": lambda x: 2 / x,
}
OF_TWO = {name: getattr(paddle, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")} | {
    "where": lambda x, y: paddle.where(x > y, x, y),
    "pow": paddle.pow,
    "x ** y": lambda x, y: x**y,
    "huber": lambda x, y: F.smooth_l1_loss(x, y, "none", 0.5),
    "divergence": lambda x, y: F.kl_div(x, y.detach(), "none"),
    "divergence of logarithms": lambda x, y: F.kl_div(x, y.detach(), "none", log_target=True),
    "weighted binary": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.detach(), None, "none", paddle.full([1], 3.0)
    ),
}

OF_TENSORS = {
    "broadcast": (lambda x, y, z: x * y / z, M, (4,), ()),
    "promoted": (lambda x, y: x.astype("float64") * y, M, M),
    "mixed sources": (lambda x, y: x.astype("float32") * y, (4, "float64"), (4,)),
    "frozen factor": (lambda x, y: x * y.detach() + y, M, M),
    "sum": (lambda x: x.sum(1), M),
    "mean": (lambda x: x.mean([0, 2], keepdim=True), (2, 3, 4)),
    "max with ties": (lambda x: x.clip(max=0.0).max(1), M),
    "min": (lambda x: x.min(), M),
    "logsumexp": (lambda x: x.logsumexp(0), M),
    "softmax": (lambda x: F.softmax(x, 0), M),
    "log_softmax": (F.log_softmax, M),
    "matmul": (lambda x, y: paddle.matmul(y=y, x=x, transpose_y=True), (2, 3, 4), (2, 5, 4)),
    "broadcast matmul": (paddle.matmul, (2, 1, 3, 4), (1, 3, 4, 2)),
    "matrix times batch": (paddle.matmul, (3, 4), (2, 4, 2)),
    "vector matmul": (paddle.matmul, (4,), M),
    "linear": (F.linear, (2, 3, 4), M, (4,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [4], w, b), (2, 3, 4), (4,), (4,)),
    "plain layer_norm": (lambda x: F.layer_norm(x, [3, 4]), (2, 3, 4)),
    "views": (lambda x: x.T.reshape([2, 8]).unsqueeze(0)[:, ::-1, 1::3].flatten() + 1, M),
    "slices": (lambda x: x[0] + x[1:3].sum(0) + x[:, 2], M),
    "unbind": (lambda x: paddle.add_n(x.unbind(1)), M),
    "split": (lambda x: paddle.subtract(*x.split([2, 1, 1], 1)[::2]), M),
    "joins": (lambda x, y: paddle.stack([paddle.concat([x, y]), paddle.concat([y, x])], 1), M, (2, 4)),
    "copies": (lambda x: F.pad(x.tile([2, 1]).flip(0).triu(), [1, 0, 0, 2]).expand([2, 9, 6]).clone(), M),
    "masked_fill": (lambda x, y: x.masked_fill(y > 0, 2.0), M, M),
    "conv": (lambda x, w, b: F.conv2d(x, w, b, padding=1), (2, 3, 5, 4), (4, 3, 3, 3), (4,)),
    "strided conv": (lambda x, w: F.conv2d(x, w, stride=2, padding=[0, 1], groups=2), (2, 4, 6, 7), (6, 2, 3, 2)),
    "dilated conv": (lambda x, w: F.conv2d(x, w, stride=[1, 3], padding=2, dilation=2), (1, 2, 7, 9), (3, 2, 2, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, None, 1, "SAME", 1, 3, "NHWC"), (2, 5, 4, 3), (3, 1, 2, 3)),
    "conv3d": (lambda x, w: F.conv3d(x, w, padding=1), (1, 2, 3, 3, 3), (2, 2, 2, 2, 2)),
    "transposed conv": (lambda x, w: F.conv2d_transpose(x, w, stride=2, padding=1), (2, 2, 3, 4), (2, 3, 3, 2)),
    "max pool with ties": (lambda x: F.max_pool2d(x.clip(max=0.0) + x * 0, 3, 2, 1), (2, 2, 5, 6)),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 2, 5, 6)),
    "padded average": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, exclusive=False), (2, 2, 5, 6)),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 1), (2, 2, 4, 6)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, weight=w, bias=b), (2, 4, 3, 3), (4,), (4,)),
    "instance_norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (2, 4, 3, 3), (4,), (4,)),
    "pool3d": (lambda x: F.max_pool3d(x, 2) + F.avg_pool3d(x, 2), (1, 2, 4, 2, 6)),
    "uneven bins": (lambda x: F.adaptive_avg_pool2d(x, [2, 3]), (2, 2, 5, 7)),
    "transposed conv3d": (lambda x, w: F.conv3d_transpose(x, w, stride=[1, 2, 1]), (1, 2, 2, 3, 2), (2, 3, 2, 2, 2)),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), (2, 2, 3, 4)),
    "uneven nearest": (lambda x: F.interpolate(x, [7, 3], data_format="NHWC"), (2, 3, 5, 2)),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (2, 2, 3, 4)),
    "bilinear corners": (lambda x: F.interpolate(x, [3, 9], mode="bilinear", align_corners=True), (2, 2, 5, 4)),
    "linear resize": (lambda x: F.interpolate(x, [9], mode="linear", align_mode=1, data_format="NCW"), (2, 2, 4)),
    "trilinear": (lambda x: F.interpolate(x, [3, 4, 5], mode="trilinear", data_format="NCDHW"), (1, 2, 2, 5, 3)),
    **{f"{how} pad": (partial(F.pad, pad=[1, 2, 2, 0], mode=how), (2, 2, 3, 4)) for how in PADDINGS},
    "roll": (lambda x: x.roll(1, 1), M),
    "repeats": (lambda x: x.repeat_interleave(3, 0), M),
    "expand_as": (lambda x, y: x.expand_as(y.detach()) + y, (4,), M),
    "channel_shuffle": (lambda x: F.channel_shuffle(x, 2), (1, 6, 2, 2)),
    "cumsum": (lambda x: x.cumsum(1), M),
    "lerp": (lambda x, y: paddle.lerp(x, y, 0.25), M, (4,)),
    "prelu": (F.prelu, (2, 4, 3), (4,)),
    "swiglu": (paddle._C_ops.swiglu, M, M),
    "norms": (lambda x: paddle.linalg.vector_norm(x, 1, 0) + paddle.linalg.vector_norm(x, 2), M),
    "normalize": (F.normalize, M),
    "norm of zeros": (lambda x: paddle.linalg.vector_norm(x * 0, 2, 1) + paddle.linalg.vector_norm(x * 0, 1, 1), M),
    "pixel shuffles": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 3), (2, 8, 3, 6)),
    "focal": (lambda x, y: F.sigmoid_focal_loss(x, (y > 0).astype("float32"), gamma=1.7), M, M),
    "smoothed labels": (lambda x: F.label_smooth(x, epsilon=0.3), M),
    "likelihood": (lambda x: F.nll_loss(x, FIRST_IGNORED), M),
    "weighted likelihood": (lambda x, w: F.nll_loss(x, LABELS, w.detach(), reduction="none"), M, (4,)),
    "pixel likelihood": (lambda x, w: F.nll_loss(x, FIRST_IGNORED.reshape([2, 1, 2]), w.detach()), (2, 4, 1, 2), (4,)),
    "all ignored": (lambda x: F.nll_loss(x, FIRST_IGNORED[:1]), (1, 4)),
    "cross_entropy": (lambda x: F.cross_entropy(x * 30, LABELS), M),
    "soft labels": (lambda x, y: F.cross_entropy(x, y.detach().abs(), soft_label=True), M, M),
    "chances": (lambda x, y: F.binary_cross_entropy((x + 0.5).clip(0, 1), y.detach(), reduction="none"), M, M),
    "gather_nd": (lambda x: paddle.gather_nd(x, paddle.stack([LABELS % 4, LABELS % 2 - 1], 1)), (4, 3, 2)),
    "binary": (lambda x, y: F.binary_cross_entropy_with_logits(x * 30, y.detach(), reduction="none"), M, M),
}


def leaf(data, dtype="float32"):
    return paddle.to_tensor(np.array(data, dtype), stop_gradient=False)


def random_leaf(shape):
    x = paddle.randn(shape[:-1], shape[-1]) if "float64" in shape else paddle.randn(shape)
    x.stop_gradient = False
    return x


def with_gradients(f, leaves):
    out = f(*leaves)
    return out, paddle.grad(out, leaves, paddle.randn(out.shape, out.dtype), allow_unused=True)


def refusals(f, make_leaves):
    """For each argument and then the result, whether overwriting it makes the backward pass fail."""
    seen = []
    for position in range(len(make_leaves()) + 1):
        leaves = make_leaves()
        tensors = [x * 1 for x in leaves]
        tensors.append(f(*tensors))
        loss = tensors[-1].sum()
        with paddle.no_grad():
            tensors[position].scale_(-2.0)
        try:
            seen.append(paddle.grad(loss, leaves, allow_unused=True))
        except RuntimeError as error:
            seen.append("inplace operation" in str(error))
    return seen


@pytest.mark.parametrize("name", OF_ONE)
def test_function_of_one_tensor(trained, name):
    # At infinity, Paddle's vectorised root and exponential are not what its scalar ones are.
    data = [*KINKS[: -2 if name in ("sqrt", "rsqrt", "silu") else None], *np.linspace(-4, 4, 14)]
    trained(OF_ONE[name]).agrees(lambda f: (with_gradients(f, [leaf(data)]), refusals(f, lambda: [leaf(data)])))


@pytest.mark.parametrize("name", OF_TWO)
def test_function_of_two_tensors(trained, name):
    def leaves():
        return [leaf(grid) for grid in np.meshgrid(KINKS, KINKS)]

    trained(OF_TWO[name]).agrees(lambda f: (with_gradients(f, leaves()), refusals(f, leaves)))


@pytest.mark.parametrize("name", OF_TENSORS)
def test_op_on_random_tensors(trained, name):
    if name == "adaptive pool" and engine.pack_hook() is None:
        pytest.skip("replay keeps the operand itself, where eager keeps a copy with a version of its own")
    function, *shapes = OF_TENSORS[name]

    def leaves():
        return [random_leaf(shape) for shape in shapes]

    trained(function).agrees(lambda f: (with_gradients(f, leaves()), refusals(f, leaves)))


def with_statistics(training):
    return lambda x, w, b: F.batch_norm(x, paddle.zeros([4]), paddle.ones([4]), w, b, training)


OF_SEVERAL = {name: row for name, row in OF_TENSORS.items() if len(row) > 2} | {
    "batch_norm": (with_statistics(True), (2, 4, 3), (4,), (4,)),
    "batch_norm for inference": (with_statistics(False), (2, 4, 3), (4,), (4,)),
    "batch_norm without a bias": (lambda x, w: with_statistics(True)(x, w, None), (2, 4, 3), (4,)),
    "weighted lerp": (paddle.lerp, M, M, (4,)),
    "filled from a tensor": (lambda x, y: x.masked_fill(x > 0, y.sum()), M, (4,)),
    "gather of one column": (lambda x, y: paddle.gather(x, INDEX[0], 1) * y, (4, 3, 2), (2,)),
    "computed scale": (lambda x, w, b: F.layer_norm(x + b, [4], (w * w)[0], b), M, M, (4,)),
    "shared scale": (lambda x, w: F.layer_norm(x * w, [4], w).sin() * w, M, (4,)),
}


@pytest.mark.parametrize("name", OF_SEVERAL)
def test_op_with_gradients_that_are_not_wanted(trained, name):
    """Paddle's kernels take other paths then, and some of those give other gradients."""
    function, *shapes = OF_SEVERAL[name]
    positions = range(len(shapes))

    def gradients(f, wanted, how):
        leaves = [random_leaf(shape) for shape in shapes]
        for position, x in enumerate(leaves):
            x.stop_gradient = how == "frozen" and position not in wanted
        tensors = [x * 1 for x in leaves] if how == "pruned behind" else leaves
        out = f(*tensors)
        if out.stop_gradient:
            return None
        loss = (out * paddle.randn(out.shape, out.dtype)).sum()
        try:
            if how != "frozen":
                return paddle.grad(loss, [leaves[position] for position in wanted], allow_unused=True)
            loss.backward()
        except ValueError as error:
            return str(error)
        return [x.grad for x in leaves]

    choices = [wanted for count in range(1, len(shapes)) for wanted in itertools.combinations(positions, count)]
    choices = [wanted for wanted in choices if 0 in wanted or name != "prelu"]  # Paddle's kernel would crash
    # Under `paddle.grad`, these kernels lose a gradient that a compiled pass gives.
    ways = ["frozen"] if name.startswith(("batch_norm", "instance_norm")) else ["frozen", "pruned", "pruned behind"]
    cases = list(itertools.product(choices, ways))
    trained(function).agrees(lambda f: [gradients(f, *case) for case in cases], atol=1e-4, compiled=False)


@pytest.mark.parametrize("name", BY_INDEX)
def test_reading_by_index(trained, name):
    # Some refuse a negative index, and the gradient of Paddle's `index_select` writes out of bounds for one.
    shift = 0 if "embedding" in name or name.startswith(("index_", "scatter")) else -2

    def scenario(f):
        def overwritten(position):
            x = random_leaf(M)
            tensors = [x * 1, INDEX + shift]
            loss = (f(*tensors) ** 2).sum()
            with paddle.no_grad():
                tensors[position].scale_(0)
            try:
                return paddle.grad(loss, x)
            except RuntimeError as error:
                return "inplace operation" in str(error)

        return with_gradients(lambda x: f(x, INDEX + shift), [random_leaf(M)]), overwritten(0), overwritten(1)

    trained(BY_INDEX[name]).agrees(scenario)


@pytest.mark.parametrize(
    ("shape", "layout", "training"),
    [((3, 4, 2, 5), "NCHW", True), ((3, 2, 5, 4), "NHWC", True), ((5, 4), "NC", True), ((3, 4, 2, 5), "NCHW", False)],
)
def test_batch_norm_and_its_running_statistics(trained, shape, layout, training):
    def function(x, weight, bias, mean, variance):
        twice = [F.batch_norm(y, mean, variance, weight, bias, training, 0.8, data_format=layout) for y in (x, x * x)]
        return twice[0] * twice[1]

    def scenario(f):
        statistics = paddle.randn([4]), paddle.rand([4]) + 0.5

        def leaves():
            return [random_leaf(size) for size in (shape, (4,), (4,))]

        def with_statistics(*xs):
            return f(*xs, *statistics)

        results = with_gradients(with_statistics, leaves()), refusals(with_statistics, leaves)
        return results, statistics, [x.inplace_version for x in statistics]

    trained(function).agrees(scenario, atol=1e-4)
