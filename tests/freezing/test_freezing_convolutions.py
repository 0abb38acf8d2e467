"""Convolutions whose filters are constants, and may be rounded."""

import copy

import paddle
import pytest
from paddle import nn

import sot
from sot_kernels import Target


def precisions(frozen, x):
    return [row.precision for row in sot.explain(frozen)(x).weights if len(row.shape) > 2]


def test_a_wide_pointwise_convolution_may_have_any_number_of_channels(agrees):
    model, x = nn.Sequential(nn.Conv2D(3, 100, 3), nn.Conv2D(100, 104, 1)), paddle.randn([1, 3, 20, 20])
    frozen = sot.freeze(model)
    agrees(lambda: frozen(x), model(x))


LAYERS = {
    "patches of whole groups": (lambda: nn.Conv2D(128, 130, 3, 2, 1), [[2, 128, 9, 8], [1, 128, 6, 11]]),
    "patches that are copied": (lambda: nn.Conv2D(72, 200, (2, 3), 1, (0, 2), 2), [[1, 72, 5, 6]]),
    "one axis": (lambda: nn.Conv1D(64, 256, 5, padding=2, data_format="NLC"), [[1, 30, 64]]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_rounded_filters_are_multiplied_as_they_are_stored(name, agrees):
    make, shapes = LAYERS[name]
    frozen = sot.freeze(model := make(), precision="int4")
    (rounded := copy.deepcopy(model)).set_state_dict(frozen.state_dict())
    for x in map(paddle.randn, shapes):
        agrees(lambda: frozen(x), rounded(x), 0.02)  # noqa: B023
    assert precisions(frozen, x) == ["int8"]
    assert "Packed(" in str(sot.explain(frozen)(x)) or "vnni" not in Target.host().features


def test_filters_keep_their_bits_if_they_are_early_narrow_or_grouped():
    shapes = [(48, 16, 1, 1), (16, 512, 1, 1), (512, 256, 1, 2), (256, 256, 1, 1)]
    model = nn.Sequential(*(nn.Conv2D(inputs, outputs, taps, groups=n) for inputs, outputs, taps, n in shapes))
    frozen = sot.symbolic_translate(sot.freeze(model, precision="int8"), backend="replay")
    assert precisions(frozen, paddle.ones([1, 48, 2, 2])) == ["float32"] * 3 + ["int8"]
