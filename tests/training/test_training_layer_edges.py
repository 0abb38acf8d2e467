"""Layers where Paddle's kernels depart from their formulas, or where a number or a size reaches a limit."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

INF, LOWEST = math.inf, float(np.finfo("float32").min)


def noise(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def with_one(array, value):
    return np.where(np.arange(array.size).reshape(array.shape) == 0, value, array).astype(array.dtype)


def outcome(function, *arguments, overwrite=False):
    """The results and gradients, or the error's type. `overwrite` changes the tensors unseen between the passes."""
    given = [paddle.to_tensor(x, stop_gradient=x.dtype.kind != "f") if hasattr(x, "shape") else x for x in arguments]
    leaves = [x for x in given if isinstance(x, paddle.Tensor) and not x.stop_gradient]
    try:
        results = paddle.utils.flatten(function(*given))
    except (ValueError, IndexError) as error:
        return type(error)
    for leaf in leaves if overwrite else ():
        leaf.set_value(np.where(noise(*leaf.shape) > 0, leaf.numpy(), 0.5))
    if roots := [y for y in results if not y.stop_gradient]:
        paddle.autograd.backward(roots, [paddle.to_tensor(noise(*y.shape), y.dtype) for y in roots])
    return results, [leaf.grad for leaf in leaves]


def batch_norm(x, scale, bias, **options):
    return F.batch_norm(x, paddle.zeros([4]), paddle.ones([4]), scale, bias, training=True, **options)


IMAGE, SCALE, BIAS = noise(2, 4, 4, 4), noise(4), noise(4)[::-1].copy()
NORMS = {
    "layer": lambda x, scale, bias: F.layer_norm(x, 4, scale, bias),
    "group": lambda x, scale, bias: F.group_norm(x, 2, weight=scale, bias=bias),
    "instance": lambda x, scale, bias: F.instance_norm(x, weight=scale, bias=bias),
    "batch": batch_norm,
    "frozen batch": lambda *tensors: batch_norm(*tensors, use_global_stats=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(trained, name):
    def scenario(f):
        extremes = [outcome(f, x, SCALE, BIAS) for x in (IMAGE * 0, IMAGE * 1e30, with_one(IMAGE, INF))]
        scales = [outcome(f, IMAGE, with_one(SCALE, value), BIAS) for value in (0, INF)]
        return outcome(f, IMAGE, SCALE, BIAS, overwrite=True), extremes, scales

    trained(NORMS[name]).agrees(scenario, rtol=1e-3, atol=1e-3)


def test_group_norm_loses_the_variance_beside_a_huge_mean(trained):
    trained(NORMS["group"]).agrees(lambda f: [outcome(f, IMAGE + mean, SCALE, BIAS) for mean in (0, 1000)])


def test_the_gradient_of_a_maximum_goes_to_the_first_tap_that_equals_it(trained):
    def scenario(f):
        ties = [outcome(f, x) for x in (IMAGE.round(), IMAGE * 0 + LOWEST, IMAGE - INF, with_one(IMAGE, math.nan))]
        return ties, outcome(f, IMAGE, overwrite=True)

    trained(lambda x: F.max_pool2d(x, 3, 2, 1) * 0.5).agrees(scenario)


def test_the_gradient_of_an_average_is_scaled_by_a_float32(trained):
    pools = trained(lambda x: (F.avg_pool2d(x, 3, 2, 1) * 2, F.adaptive_avg_pool2d(x, [1, 3]) * 2))
    pools.agrees(lambda f: outcome(f, noise(1, 2, 5, 7, dtype="float64")), rtol=1e-12, atol=1e-14)


def test_padding_wider_than_the_window_on_images_of_any_height(trained):
    def windows(x, filters):
        return F.conv2d(x, filters, stride=2, padding=3).tanh(), F.avg_pool2d(x, 2, 3, 3, exclusive=False) * 2

    heights = (8, 9, 10, 11, 12, 1)
    trained(windows).agrees(lambda f: [outcome(f, noise(1, 2, n, 4), noise(3, 2, 1, 1)) for n in heights])


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv2d_transpose])
def test_an_infinity_in_a_convolution_spreads_no_further_than_in_eager_code(trained, convolve):
    x, filters = noise(1, 2, 5, 5), noise(2, 2, 3, 3)
    cases = [(x, filters), (x, with_one(filters, INF)), (with_one(x, INF), filters)]
    subject = trained(lambda x, filters: convolve(x, filters, stride=2, padding=1) * 2)
    subject.agrees(lambda f: [outcome(f, *case) for case in cases])


def test_interpolation_weighs_far_pixels_in_float32(trained):
    subject = trained(lambda x: F.interpolate(x, [2, 3001], mode="bilinear") * 2)
    subject.agrees(lambda f: outcome(f, noise(1, 1, 2, 4999)), rtol=1e-5, atol=1e-5)


def test_index_select_counts_a_negative_index_from_the_end_of_its_result(trained):
    subject = trained(lambda x, index: paddle.index_select(x, index) * 2)
    subject.agrees(lambda f: [outcome(f, noise(4, 2), np.array(index)) for index in ([3, 0, 1], [-1, 0, 1])])


def assigned(x, value):
    whole = x.astype("int32")
    whole[1:] = value
    return whole.astype("float64") - 2**24


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, value: paddle.full_like(x, value) + x, [0.1, 0.3, 1e39, -1e39, INF, math.nan]),
        (lambda x, epsilon: F.layer_norm(x, 3, epsilon=epsilon) * 2, [1e-5, 1e-4, 1e-3, 1.1e-3, -1e-5, math.nan]),
        (lambda x, diagonal: x.tril(diagonal) * 2, [2, 3, -1, 2**31, 2**32 + 1]),
        (assigned, [2, 3, 2**24 + 1]),
    ],
)
def test_a_varying_number_leaves_the_range_of_its_op(trained, function, numbers):
    trained(function).agrees(lambda f: [outcome(f, noise(3, 3), n) for n in numbers], rtol=1e-5, compiled=False)
