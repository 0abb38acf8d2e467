"""Convolution, pooling and resampling give what eager Paddle gives, whatever their geometry."""

import math
import random

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sot

LAYOUTS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def seeded(count):
    def decorate(test):
        quiet = [HealthCheck.function_scoped_fixture]
        once = settings(max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=quiet)
        return once(given(seed=st.integers(0, 2**32))(test))

    return decorate


class Scene:
    """A random image, in which a few pixels may be NaN or infinite."""

    def __init__(self, seed, channels=(1, 2, 6), ranks=(1, 2, 2, 2, 3), dtypes=("float32", "float32", "float64")):
        self.rng = rng = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.rank, self.dtype = rng.choice(ranks), rng.choice(dtypes)
        self.channels, self.layout = rng.choice(channels), LAYOUTS[self.rank][rng.random() < 0.25]
        self.space = self.each(7, 9, 20 if self.rank < 3 else 8)
        axes = [*self.space, self.channels] if self.layout.endswith("C") else [self.channels, *self.space]
        self.image = self.normal(rng.choice([1, 2]), *axes)
        for value in (math.nan, math.inf, -math.inf) if rng.random() < 0.3 else ():
            self.image.flat[rng.randrange(self.image.size)] = value

    def each(self, *choices):
        return self.rng.choices(choices, k=self.rank)

    def normal(self, *shape):
        return self.numbers.standard_normal(shape).astype(self.dtype)

    def padding(self):
        return self.rng.choice([0, 1, self.each(0, 1), self.each(0, 1) + self.each(0, 1), "SAME", "VALID"])

    def check(self, compiled, function, *others):
        sot.reset()  # every example shares one code object
        subject = compiled(function)
        arrays = (self.image, *others)
        atol = 100 * np.finfo(self.dtype).eps

        def arguments():
            paddle.utils.unique_name.switch()  # some of Paddle's wrappers count their calls there
            return [paddle.to_tensor(array) for array in arrays]

        with paddle.utils.unique_name.guard():
            runs = subject.check(arguments, atol=atol)
        assert subject.replayed == []
        return runs


@seeded(14)
def test_convolutions(compiled, seed):
    scene = Scene(seed)
    groups = scene.rng.choice([n for n in (1, 2, scene.channels) if scene.channels % n == 0])
    count = groups * scene.rng.choice([1, 2, 7])
    filters = scene.normal(count, scene.channels // groups, *scene.each(1, 2, 3))
    options = scene.each(1, 1, 2, 3), scene.padding(), scene.each(1, 1, 2), groups, scene.layout
    conv = getattr(F, f"conv{scene.rank}d")
    assert scene.check(compiled, lambda x, w, b: F.elu(conv(x, w, b, *options)), filters, scene.normal(count))


@seeded(8)
def test_transposed_convolutions(compiled, seed):
    scene = Scene(seed)
    groups = scene.rng.choice([n for n in (1, 2, scene.channels) if scene.channels % n == 0])
    filters = scene.normal(scene.channels, scene.rng.choice([1, 3]), *scene.each(1, 2, 3, 4))
    strides = scene.each(1, 2) if scene.rank == 3 else scene.each(1, 2, 2, 3)
    options = {
        "stride": strides,
        "padding": scene.each(0, 1),
        "output_padding": [scene.rng.randrange(stride) for stride in strides],
        "dilation": scene.each(1, 1, 2),
        "groups": groups,
        "data_format": scene.layout,
    }
    conv = getattr(F, f"conv{scene.rank}d_transpose")
    assert scene.check(compiled, lambda x, w: conv(x, w, **options), filters)


@seeded(14)
def test_pooling(compiled, seed):
    scene = Scene(seed, ranks=(2, 2, 3))
    rank, layout, counts = scene.rank, scene.layout, scene.each(1, 2, 3, 7)
    geometry = {"kernel_size": scene.each(2, 3, 4), "stride": scene.each(1, 2, 3), "padding": scene.padding()}
    is_explicit = not isinstance(geometry["padding"], str)
    geometry |= {"ceil_mode": is_explicit and scene.rng.random() < 0.4, "data_format": layout}
    geometry |= {"exclusive": False} if (is_inclusive := scene.rng.random() < 0.3) else {}
    kind = "avg" if is_inclusive else scene.rng.choice(["avg", "max", "max"])
    pool, adaptive = getattr(F, f"{kind}_pool{rank}d"), getattr(F, f"adaptive_avg_pool{rank}d")
    runs = scene.check(compiled, lambda x: (pool(x, **geometry), adaptive(x, counts, layout)))
    assert runs or not np.isfinite(scene.image).all()


def test_one_program_serves_every_batch_and_image_size(compiled):
    def function(x, first, depthwise, last):
        x = F.max_pool2d(F.relu(F.conv2d(x, first, stride=2, padding=1)), 3, 2, 1)
        x = x + F.conv2d(x, depthwise, padding=2, groups=4)
        return x, F.adaptive_avg_pool2d(F.conv2d(x, last, padding=1), 1)

    numbers, subject = np.random.default_rng(0), compiled(function)
    weights = [numbers.standard_normal(shape, "float32") / 4 for shape in [(4, 3, 3, 3), (4, 1, 5, 5), (5, 4, 3, 3)]]
    graphs = []
    for batch, height, width in [(2, 20, 21), (3, 33, 40), (5, 18, 71), (2, 47, 26)]:
        arrays = [numbers.standard_normal((batch, 3, height, width), "float32"), *weights]
        assert subject.check(lambda arrays=arrays: [paddle.to_tensor(array) for array in arrays], atol=1e-4)
        graphs.append(subject.graphs)
    assert graphs[1] == graphs[-1]
    assert subject.replayed == []


@seeded(16)
def test_interpolation(compiled, seed):
    scene = Scene(seed, dtypes=["float32"])
    rng, rank = scene.rng, scene.rank
    is_nearest = rank > 1 and rng.random() < 0.4
    mode = "nearest" if is_nearest else ["linear", "bilinear", "trilinear"][rank - 1]
    options = rng.choice(
        [{"size": scene.each(2, 5, 9, 33)}, {"scale_factor": scene.each(0.3, 0.5, 1.0, 1.7, 2.0, 3.0)}]
    )
    options |= {"align_corners": not is_nearest and rng.random() < 0.3, "align_mode": rng.choice([0, 0, 1])}
    options |= {"data_format": scene.layout.replace("L", "W")}
    assert scene.check(compiled, lambda x: F.interpolate(x, mode=mode, **options))


@seeded(8)
def test_padding(compiled, seed):
    scene = Scene(seed)
    widths, mode = (
        scene.each(0, 1, 3) + scene.each(1, 2),
        scene.rng.choice(["constant", "reflect", "replicate", "circular"]),
    )
    assert scene.check(compiled, lambda x: F.pad(x, widths, mode, 0.1, scene.layout) * 2)


def same(stride, taps, groups=1):
    filters = paddle.rand([4, 4 // groups, taps, taps])
    return lambda x: F.conv2d(x, filters, stride=stride, padding="SAME", groups=groups)


def window_mask(x):
    mask = paddle.zeros(x.shape[2:])
    for number, rows in enumerate([slice(0, -9), slice(-9, -3), slice(-3, None)]):
        mask[rows, 2:-18] = number + 1
        mask[rows, 3:3] = -1
    return mask


def with_infinities(x):
    return x.masked_fill(x > 1, math.inf)


OF_ANY_SIZE = {
    "slices that may be empty": window_mask,
    "perhaps the same size": lambda x: F.interpolate(with_infinities(x), (x.shape[2], 20), mode="bilinear"),
    "perhaps no scaling": lambda x: F.interpolate(with_infinities(x), scale_factor=[1, 33 / 32], mode="bilinear"),
    **{f"same padding, {taps} taps": same(2, taps) for taps in (1, 2, 3, 4, 5)},
    "same padding, stride 3": same(3, 2),
    "same padding, depthwise": same(2, 3, groups=4),
    "same pooling": lambda x: (F.max_pool2d(x, 3, 2, "SAME"), F.avg_pool2d(x, 3, 2, "SAME")),
    "pyramid": lambda x: [F.adaptive_avg_pool2d(x, bins) for bins in (2, 3, (1, 6))],
    "back to the size": lambda x: F.interpolate(F.max_pool2d(x, 2), x.shape[2:], mode="bilinear") + x,
    "back to the shape": lambda x: F.interpolate(x[:, :, :3, :4], paddle.shape(x)[2:], mode="nearest") + x,
    "padded to a multiple": lambda x: F.pad(x, [0, 0, 0, 0, 0, -x.shape[2] % 7, 0, -x.shape[3] % 7]) * 2,
    "shifted": lambda x: paddle.roll(x, shifts=(-3, 2), axis=(2, 3)) * 2,
    "merged patches": lambda x: (x[:, :, 0::2, 1::2] * 2, x[:, None, 1, 1::3] * 2),
    "sizes in tensors": lambda x: (
        paddle.ones(paddle.shape(x)) + x[:1].expand(paddle.shape(x)),
        x[:1, :, :1].tile([paddle.shape(x)[0], 2, paddle.shape(x)[2], 1]),
    ),
}


@pytest.mark.parametrize("name", OF_ANY_SIZE)
def test_geometry_that_depends_on_the_size_of_the_image(compiled, name):
    sot.reset()
    numbers, subject = np.random.default_rng(0), compiled(OF_ANY_SIZE[name])
    subject.fast(paddle.rand([2, 4, 9, 10]))  # some of Paddle's wrappers start a count of their calls
    for shape in [(2, 4, 9, 10), (3, 4, 12, 15), (4, 4, 13, 38), (2, 4, 14, 20), (2, 4, 11, 33)]:
        image = numbers.standard_normal(shape, "float32")
        assert subject.check(lambda image=image: [paddle.to_tensor(image)], atol=1e-4) == 1
    assert subject.replayed == []
    assert subject.graphs <= 3


def test_pooling_with_same_padding_and_ceil_mode(compiled):
    image = np.random.default_rng(0).standard_normal((1, 2, 8, 9), "float32")
    subject = compiled(lambda x: F.avg_pool2d(x, [3, 2], [1, 3], "SAME", ceil_mode=True) + 1)
    subject.check(lambda: [paddle.to_tensor(image)])


@pytest.mark.parametrize(("old", "new"), [(7, 5), (5, 3), (3, 23)])
def test_interpolation_reads_paddles_pixels_where_a_place_is_nearly_whole(compiled, old, new):
    scene = Scene(0, dtypes=["float32"])
    scene.image = np.where(np.eye(old), math.nan, 1).astype("float32")[None]
    assert scene.check(compiled, lambda x: F.interpolate(x, [new], mode="linear", data_format="NCW"))
