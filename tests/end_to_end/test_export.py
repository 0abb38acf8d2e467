import math
import subprocess
import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import sot


class Encoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(20, 8), nn.Embedding(64, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5)
        self.offset = np.arange(8, dtype="float32")

    def forward(self, ids, scale=1.0):
        batch, length = ids.shape
        x = self.words(ids) + self.positions(paddle.arange(length)) + paddle.to_tensor(self.offset)
        x = self.layer(x) * scale
        return {"mean": x.sum(axis=1) / length, "flat": x.reshape([batch * length, -1])}


def convnet():
    return nn.Sequential(
        nn.Conv2D(3, 4, 3, 2), nn.BatchNorm2D(4), nn.ReLU(), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 2)
    )


def assert_same(loaded, expected):
    for got, want in zip(paddle.utils.flatten(loaded), expected, strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4, atol=1e-5)


def test_dynamic_axes_and_evaluation_mode(tmp_path):
    model = Encoder()
    sot.export(
        sot.symbolic_translate(model), (paddle.randint(0, 20, [2, 5]), 2.0), tmp_path / "m", dynamic_axes={0: [0, 1]}
    )
    assert model.training and model.layer.training
    model.eval()
    loaded = paddle.jit.load(str(tmp_path / "m"))
    for shape in ([2, 5], [1, 1], [7, 33]):
        ids = paddle.randint(0, 20, shape)
        assert_same(loaded(ids), model(ids, 2.0).values())


def test_paddle_inference_runs_it_without_sot(tmp_path):
    model, x = convnet(), paddle.rand([2, 3, 20, 24])
    sot.export(model, [InputSpec([None, 3, None, None], "float32", "image")], tmp_path / "new" / "net")
    model.eval()
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=model(x).numpy())
    script = """
import sys, numpy as np, paddle.inference as inference
predictor = inference.create_predictor(inference.Config("new/net.json", "new/net.pdiparams"))
data = np.load("data.npz")
predictor.get_input_handle("image").copy_from_cpu(data["x"])
predictor.run()
result = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
np.testing.assert_allclose(result, data["y"], atol=1e-5)
assert not [name for name in sys.modules if name.startswith("sot")]
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def of_sizes(x):
    n, _, height, width = x.shape
    half = F.interpolate(x, scale_factor=0.75)
    written = (x * 2).reshape([n, -1])
    written[:, 0] = height
    return (
        x * height**-0.5 + math.sqrt(width) / n - math.ceil(height / 4) + round(width * 0.3) + math.log2(height),
        x / int(np.prod(x.shape[1:])) + min(height, width) + (-height) // 5 + (-width) % 5 + 2 ** (n - 1),
        x.sum() * paddle.to_tensor([height, width], "float32") + paddle.to_tensor(n / 2),
        F.interpolate(F.avg_pool2d(x, 2), size=half.shape[2:], mode="bilinear") + half,
        F.pad(x, [0, -width % 4, 0, height // 3]) ** (n + 1),
        paddle.arange(width) / width + paddle.full([1], 1 / height),
        paddle.einsum("nchw,nchv->nwv", x, x),
        F.pad(x, [0, 0, 0, 0, n, 0, 0, -width % 5]),
        paddle.triu(x, width - height),
        written,
        x,
    )


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.lstm = nn.BatchNorm(2, act="swish"), nn.LSTM(2, 3, direction="bidirect")

    def forward(self, x):
        return self.lstm(self.norm(x).mean(2).transpose([0, 2, 1]))


@pytest.mark.filterwarnings("error::sot.TranslationWarning")
@pytest.mark.parametrize("make", [lambda: of_sizes, Recurrent])
def test_a_model_is_right_at_other_sizes(tmp_path, make):
    model = make()
    sot.export(model, paddle.rand([2, 2, 8, 10]), tmp_path / "m", dynamic_axes={0: [0, 2, 3]})
    getattr(model, "eval", bool)()
    loaded = paddle.jit.load(str(tmp_path / "m"))
    for shape in ([1, 2, 13, 7], [3, 2, 6, 15]):
        x = paddle.rand(shape)
        assert_same(loaded(x), paddle.utils.flatten(model(x)))


def test_a_function_with_writes_and_no_weights_replaces_an_earlier_model(tmp_path):
    def f(x):
        y = x * 2
        y[0] = 1.0
        return y.add_(x), x

    sot.export(nn.Linear(3, 3), paddle.ones([3]), tmp_path / "m")
    sot.export(f, paddle.ones([3]), tmp_path / "m")
    x = paddle.rand([3])
    assert_same(paddle.jit.load(str(tmp_path / "m"))(x), f(x))


def branches(x):
    return x + 1 if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("function", "options", "error", "complaint"),
    [
        (branches, {}, sot.GraphBreakError, f"test_export.py:{branches.__code__.co_firstlineno + 1}: "),
        (lambda x: x.scale_(2.0), {}, sot.ExportError, r"test_export.py:\d+ writes to an input"),
        (lambda x: [y := x * 2, y[:2].scale_(2.0)], {}, sot.ExportError, "read through another"),
        (lambda x: (x + 1, "label"), {}, sot.ExportError, "returns a str"),
        (lambda x: None, {}, sot.ExportError, "returns no tensor"),
        (lambda x: [row * 2 for row in x], {"dynamic_axes": {0: [0]}}, sot.ExportError, "axis 0 of argument 0"),
        (lambda x: x + 1, {"dynamic_axes": {0: [2]}}, ValueError, "axis 2 of argument 0"),
        (lambda x: x + 1, {"dynamic_axes": {1: [0]}}, ValueError, "argument 1"),
        (lambda x: x @ x[:2], {}, ValueError, "dim"),
        (lambda x: {}["mine"], {}, KeyError, "mine"),
        (3, {}, TypeError, "not int"),
    ],
)
def test_a_failed_export_names_the_cause_and_leaves_earlier_files(tmp_path, function, options, error, complaint):
    sot.export(nn.Linear(3, 3), paddle.ones([3]), tmp_path / "m")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    x = paddle.ones([3])
    with pytest.raises(error, match=complaint):
        sot.export(function, [x], tmp_path / "m", **options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert x.tolist() == [1, 1, 1]


def test_a_branch_on_a_varying_size_is_announced(tmp_path):
    with pytest.warns(sot.TranslationWarning, match="right only where .*8"):
        sot.export(lambda x: x * 2 if x.shape[0] < 8 else x, paddle.ones([3]), tmp_path / "m", dynamic_axes={0: [0]})


def test_a_folder_is_not_a_name(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        sot.export(lambda x: x + 1, paddle.ones([3]), tmp_path)
