"""`forward` and the other methods of a translated layer."""

import inspect
import pickle

import paddle
import pytest
from paddle import nn

import sot


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, scale=2.0):
        """Scaled."""
        return self.linear(x) * scale

    def generate(self, x, steps):
        for _ in range(steps):
            x = self.forward(self(x)).tanh()
        return x

    def branch(self, x):
        return self(x) if x.sum() > 0 else x

    def describe(self, prefix):
        return prefix + type(self).__name__

    def each(self, x):
        yield self(x)


def test_forward_and_other_methods_are_translated_whole():
    model, x = Model(), paddle.rand([2, 3])
    fast = sot.symbolic_translate(model)
    for _ in range(3):
        assert paddle.allclose(fast.forward(x), model(x), atol=1e-6)
        assert paddle.allclose(fast.generate(x, steps=3), model.generate(x, 3), atol=1e-6)
    stats = sot.stats()
    assert (stats.translations, stats.cache_hits, stats.graph_breaks) == (2, 4, 0)


def test_a_call_without_tensors_and_a_generator_are_left_alone():
    fast = sot.symbolic_translate(Model())
    assert fast.describe("a ") == "a Model"
    assert inspect.isgeneratorfunction(fast.each)
    assert sot.stats().translations == 0


def test_methods_look_like_the_originals():
    model = Model()
    fast = sot.symbolic_translate(model)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert inspect.getfullargspec(fast.forward) == inspect.getfullargspec(model.forward)
    assert (fast.forward.__code__, fast.forward.__doc__) == (Model.forward.__code__, "Scaled.")
    assert fast.forward == fast.forward
    assert type(fast).forward is Model.forward
    x = paddle.rand([3])
    assert paddle.allclose(pickle.loads(pickle.dumps(fast.generate))(x, 1), model.generate(x, 1))


def test_a_method_that_is_replaced_later_is_seen(monkeypatch):
    model, x = Model(), paddle.rand([3])
    fast = sot.symbolic_translate(model)
    fast.generate(x, 1)
    monkeypatch.setattr(Model, "forward", lambda self, x: x + 1)
    assert paddle.allclose(fast.forward(x), x + 1)
    assert paddle.allclose(fast.generate(x, 1), (x + 2).tanh())
    model.generate = lambda x, steps: steps
    assert fast.generate(x, 5) == 5


def test_fullgraph_is_asked_of_forward_alone():
    fast, x = sot.symbolic_translate(Model(), fullgraph=True), paddle.ones([3])
    assert paddle.allclose(fast.branch(x), fast.forward(x))
    with pytest.raises(sot.GraphBreakError):
        fast.forward(x, scale=type("Loud", (), {"__rmul__": lambda self, y: y.numpy()})())


def test_methods_join_a_callers_graph_and_can_be_explained():
    fast, x = sot.symbolic_translate(Model()), paddle.rand([3])
    generate = fast.generate
    for target in (generate, lambda x, steps: generate(fast.forward(x), steps)):
        report = sot.explain(target)(x, 2)
        assert (len(report.graphs), report.breaks) == (1, [])


def test_paddle_can_still_save_a_translated_layer(tmp_path):
    model, x = Model(), paddle.rand([2, 3])
    paddle.jit.save(sot.symbolic_translate(model), str(tmp_path / "m"), [paddle.static.InputSpec([2, 3])])
    assert paddle.allclose(paddle.jit.load(str(tmp_path / "m"))(x), Model.forward(model, x))
