"""A frozen layer computes what eager code computes from the same weights, however the model reaches them."""

import copy
import functools
import gc
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.nn import functional as F

import sot
from sot_kernels.transforms import hoisting

TOLERANCES = {"float32": 1e-5, "bfloat16": 0.02, "int8": 0.04, "int4": 0.3}


class Using(nn.Layer):
    def __init__(self, use):
        super().__init__()
        self.linear, self.use = nn.Linear(64, 64), use

    def forward(self, x):
        return self.use(x, self.linear.weight)


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.first, self.second = nn.Embedding(100, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.second.weight = self.first.weight

    def forward(self, ids):
        assert self.first.weight is self.second.weight
        return paddle.matmul(self.second(self.first(self.table(ids))), self.table.weight, transpose_y=True)

    def generate(self, ids, steps=2):
        for _ in range(steps):
            ids = paddle.concat([ids, self(ids)[:, -1:].argmax(-1)], 1)
        return ids


def with_rounded_weights(model, frozen):
    model = copy.deepcopy(model)
    assert model.set_state_dict(frozen.state_dict()) == ([], [])
    return model


@pytest.mark.parametrize("precision", TOLERANCES)
def test_tied_weights_are_stored_once(precision, agrees):
    model, ids = Tied(), paddle.randint(0, 100, [2, 5])
    frozen = sot.freeze(model, precision=precision)
    agrees(lambda: frozen(ids), model(ids), TOLERANCES[precision])
    report = sot.explain(frozen)(ids)
    assert [row.name for row in report.weights] == ["table.weight", "first.weight", "first.bias", "second.bias"]
    assert len(report.graphs[0].inputs) == 1 and not report.breaks and not report.placements[0].replayed


def test_methods_are_translated_and_record_no_gradients(agrees):
    model, ids = Tied(), paddle.randint(0, 100, [2, 5])
    frozen = sot.freeze(model)
    agrees(lambda: frozen.generate(ids), model.generate(ids), 0)
    assert sot.stats().native_runs == 2 and isinstance(frozen, Tied)
    frozen, x = sot.freeze(nn.Linear(4, 4)), paddle.ones([4])
    x.stop_gradient = False
    inlined = sot.symbolic_translate(lambda x: (frozen(x), x * 2), fullgraph=True)
    for _ in range(3):
        assert frozen(x).stop_gradient and frozen.forward(x).stop_gradient and paddle.is_grad_enabled()
        assert [y.stop_gradient for y in inlined(x)] == [True, False]


USES = {
    "transposed": lambda x, w: x @ w.T,
    "on the left": lambda x, w: w @ x.T,
    "sliced": lambda x, w: x[:, :7] @ w[3:10, 16:50],
    "scaled": lambda x, w: x @ (2 * w + 1),
    "elementwise": lambda x, w: x + w[:3],
    "replayed": lambda x, w: x + paddle.linalg.matrix_power(w, 2)[:3],
    "viewed across a replayed op": lambda x, w: (view := w.T, paddle.linalg.matrix_power(x.T @ x, 1) + view)[1],
    "returned": lambda x, w: (x + 1, w, w[1]),
    "given back by an op": lambda x, w: x[0] + F.dropout(w, 0.5, training=False),
    "read as a number": lambda x, w: x + 1 if w[0, 0] > 0 else x - 1,
    "in NumPy": lambda x, w: paddle.to_tensor(x.numpy() @ w.numpy()),
    "copied and written": lambda x, w: w.clone().add_(x[0]),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_sees_the_rounded_weights(use, agrees):
    model, x = Using(USES[use]), paddle.randn([3, 64])
    frozen = sot.freeze(model, precision="int4")
    agrees(lambda: frozen(x), with_rounded_weights(model, frozen)(x))


@pytest.mark.parametrize("backend", ["replay", "pir", lambda graph, examples: graph])
def test_other_backends(backend, agrees):
    model, ids = Tied(), paddle.randint(0, 100, [2, 5])
    frozen = sot.symbolic_translate(sot.freeze(model, precision="int8"), backend=backend)
    agrees(lambda: frozen(ids), with_rounded_weights(model, frozen)(ids))
    assert not sot.stats().native_runs


def test_without_the_kernel_compiler_weights_keep_their_bits(monkeypatch, agrees):
    for module in ("backends.choices", "freezing.policy"):
        monkeypatch.setattr(f"sot_executor.{module}.native_backend", lambda: None)
    model, ids = Tied(), paddle.randint(0, 100, [2, 5])
    frozen = sot.freeze(model, precision="int8")
    agrees(lambda: frozen(ids), model(ids))
    assert sot.explain(frozen)(ids).weights[0].why == "sot-kernels is not installed"


@settings(max_examples=8)
@given(st.integers(1, 140), st.integers(1, 70), st.sampled_from(sorted(TOLERANCES)))
def test_any_shape_is_stored_and_multiplied(depth, columns, precision):
    model, x = nn.Linear(depth, columns), paddle.randn([5, depth])
    frozen = sot.freeze(model, precision=precision)
    for got, want in [(frozen.weight, model.weight), *((frozen(x), model(x)) for _ in range(2))]:
        assert float((got - want).abs().max()) <= TOLERANCES[precision] * float(want.abs().max())


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("family", [nn.LSTM, nn.GRU])
def test_recurrent_layers(family, precision, agrees):
    model, x = family(64, 64, num_layers=2, direction="bidirect", dropout=0.5), paddle.randn([2, 5, 64])
    frozen = sot.freeze(model, precision=precision)
    model.eval()
    agrees(lambda: frozen(x), model(x), TOLERANCES[precision])
    ledger = frozen.weight_hh_l0.frozen_weight.ledger
    assert sot.stats().native_runs and not sot.stats().graph_breaks and not ledger.open


def test_convolutions_and_batch_norm(agrees):
    model = nn.Sequential(nn.Conv2D(3, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Conv2D(16, 8, 1), nn.Dropout())
    model(x := paddle.randn([2, 3, 9, 9]))
    frozen = sot.freeze(model)
    assert all(layer.training for layer in model.sublayers())
    model.eval()
    agrees(lambda: frozen(x), model(x))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int64", "bool"])
def test_other_dtypes_stay_as_they_are(dtype):
    model = Using(lambda x, w: w.astype("float32") + x)
    model.linear.weight = paddle.base.framework.EagerParamBase.from_tensor((9 * paddle.randn([64, 64])).astype(dtype))
    frozen, x = sot.freeze(model, precision="int8"), paddle.ones([64])
    assert (
        all(np.array_equal(frozen(x), model(x)) for _ in range(3)) and frozen.linear.weight.dtype.name == dtype.upper()
    )


class Roundabout(nn.Layer):
    """It reaches its weights and its layers in ways that `deepcopy` or `Layer` do not follow."""

    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(64, 64), nn.Dropout()
        self.listed = nn.ParameterList([self.create_parameter([64]) for _ in range(2)])
        self.normed = nn.utils.weight_norm(nn.Linear(64, 64))
        self.helper = SimpleNamespace(weight=self.linear.weight)
        self.pair = [self.linear.weight, self.linear.bias]
        self.closure = lambda x: self.dropout(self.linear(x))
        self.partial = functools.partial(lambda x, layer=self.linear: layer(x))
        self.linear.weight.gain = 3
        self.register_forward_post_hook(lambda _, inputs, y: y + self.listed[0])

    def forward(self, x):
        x = self.closure(x) + self.partial(x) + F.linear(x, *self.pair) + x @ self.helper.weight + self.normed(x)
        return sum(self.listed, x * self.linear.weight.gain).astype(self.parameters()[0].dtype)


def test_no_path_leads_back_to_the_original(agrees):
    model, x = Roundabout(), paddle.randn([3, 64])
    frozen = sot.freeze(model)
    model.eval()
    expected = model(x)
    model.train()
    for weight in model.parameters():
        weight.set_value(paddle.ones_like(weight))
    agrees(lambda: frozen(x), expected)
    assert not sot.stats().graph_breaks


@pytest.mark.parametrize("wrap", [sot.symbolic_translate, sot.to_static, paddle.jit.to_static, sot.freeze])
def test_parts_that_are_translated_already(wrap, agrees):
    inner, outer, x = nn.Linear(64, 64), nn.Linear(64, 4), paddle.randn([3, 64])
    expected = outer(inner(x))
    frozen = sot.freeze(nn.Sequential(wrap(inner), outer))
    inner.weight.set_value(paddle.zeros([64, 64]))
    agrees(lambda: frozen(x), expected)
    assert not sot.stats().graph_breaks


def test_an_eval_that_changes_weights_runs_on_the_copy(agrees):
    class Doubling(nn.Linear):
        def eval(self):
            self.weight.set_value(2 * self.weight)
            return super().eval()

    model, x = Doubling(4, 4, bias_attr=False), paddle.randn([4])
    frozen = sot.freeze(model)
    agrees(lambda: frozen.eval()(x), 2 * model(x))


def test_a_part_passes_gradients_to_its_input(agrees):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()), paddle.randn([300, 64])
    parts, x.stop_gradient = list(sot.freeze(model)), False

    def through(layers):
        return functools.reduce(lambda y, layer: layer(y), layers, x) * layers[0](x.detach())

    fast = sot.symbolic_translate(through)
    agrees(lambda: paddle.grad(fast(parts), x), paddle.grad(through(list(model)), x), 1e-4)


@pytest.mark.parametrize(("precision", "ordinary"), [("int8", 0.0), ("int8", 1.0), ("int4", 1.0)])
def test_a_layer_that_rounding_would_hurt_keeps_more_bits(precision, ordinary, agrees):
    model, x = nn.Linear(128, 64), paddle.randn([3, 128])
    model.weight.set_value(paddle.concat([1000 * model.weight[:1], ordinary * model.weight[1:]]))
    x[:, 0] /= 1000
    frozen = sot.freeze(model, precision=precision)
    assert sot.explain(frozen)(x).weights[0].precision == ("bfloat16" if ordinary else precision)
    agrees(lambda: frozen(x), model(x), 0.02 if ordinary else 1)


@pytest.mark.parametrize(("rows", "kept"), [(100, "int8"), (10000, "int4")])
def test_a_table_keeps_eight_bits_while_the_model_stays_small(rows, kept):
    frozen = sot.freeze(nn.Sequential(nn.Embedding(rows, 128), nn.Linear(128, 512)), precision="int4")
    weights = sot.explain(frozen)(paddle.to_tensor([1])).weights
    assert [row.precision for row in weights] == [kept, "int4", "float32"]


def test_a_loaded_model(tmp_path, agrees):
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 96), nn.LayerNorm(96), nn.Linear(96, 64))
    spec, ids = paddle.static.InputSpec([None, None], "int64"), paddle.randint(0, 100, [2, 5])
    paddle.jit.save(paddle.jit.to_static(model, [spec], full_graph=True), path := str(tmp_path / "model"))
    expected = (loaded := paddle.jit.load(path))(ids)
    frozen = sot.freeze(loaded, precision="int8")
    for weight in loaded.parameters():
        weight.set_value(paddle.zeros_like(weight))
    agrees(lambda: frozen(ids), expected, TOLERANCES["int8"])
    assert {row.precision for row in sot.explain(frozen)(ids).weights if len(row.shape) == 2} == {"int8"}
    assert not sot.stats().graph_breaks
    with sot.override(disable=True):
        agrees(lambda: frozen(ids), expected, TOLERANCES["int8"])


class Head(nn.Layer):
    def __init__(self, rows, columns, **attributes):
        super().__init__()
        self.weight = self.create_parameter([rows, columns])
        vars(self).update(attributes)

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True)


@pytest.mark.parametrize(
    ("head", "is_foreseen"),
    [(Head(1000, 64), True), (Head(150, 150, in_features=150, out_features=150), True), (Head(150, 130), False)],
)
def test_a_transposed_matrix_is_packed_once_if_that_is_foreseen(head, is_foreseen, agrees):
    frozen, x = sot.freeze(head, precision="int8"), paddle.randn([2, 3, head.weight.shape[1]])
    gc.collect()
    before = len(hoisting._results)
    agrees(lambda: frozen(x), head(x), TOLERANCES["int8"])
    assert len(hoisting._results) - before == (not is_foreseen)
