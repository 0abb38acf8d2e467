import functools
import io
import pickle

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import sot
from sot import to_static

SPEC = [InputSpec([None, 2], "float32")]


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 3)

    def forward(self, x):
        return self.linear(x).tanh()


class Decorated(Net):
    @to_static(input_spec=SPEC, full_graph=True, backend="CINN")
    def forward(self, x):
        return self.linear(x).tanh()


def called(layer):
    layer(paddle.ones([4, 2]))
    return layer


WAYS = {
    "symbolic_translate": lambda: sot.symbolic_translate(Net()),
    "to_static": lambda: to_static(Net()),
    "decorator": Decorated,
}
every_way = pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)


def expected(layer, x):
    return (x @ layer.linear.weight + layer.linear.bias).tanh()


def computes_right(function, layer):
    x = paddle.rand([4, 2])
    return all(paddle.allclose(function(x), expected(layer, x), atol=1e-6) for _ in range(2))


def test_to_static_changes_a_layer_in_place_and_can_be_rolled_back():
    net = Net()
    assert to_static(net) is net and to_static(net, backend="replay") is net
    assert computes_right(net, net) and (sot.stats().graphs, sot.stats().cache_hits) == (1, 1)
    net.forward.rollback()
    assert computes_right(net, net) and sot.stats().cache_hits == 1


def test_to_static_on_functions_allows_branches_and_obeys_paddles_switch():
    @to_static
    def f(x):
        """Mine."""
        return x + 1 if x.sum() > 0 else x, sot.psdb.in_sot()

    assert (f.__name__, f.__doc__, f(paddle.ones([1]))[1]) == ("f", "Mine.", True)
    paddle.jit.enable_to_static(False)
    try:
        assert f(paddle.ones([1]))[1] is False
    finally:
        paddle.jit.enable_to_static(True)


@every_way
def test_checkpoints_load_either_way(make, tmp_path):
    plain, fast = Net(), called(make())
    for source, destination in ((plain, fast), (make(), plain)):
        paddle.save(source.state_dict(), str(tmp_path / "weights"))
        assert destination.set_state_dict(paddle.load(str(tmp_path / "weights"))) == ([], [])
        assert computes_right(destination, source)


@every_way
def test_a_copy_has_its_own_weights_and_is_still_translated(make, duplicate):
    original = called(make())
    twin = duplicate(original)
    twin.linear.weight.set_value(paddle.ones([2, 3]))
    sot.reset()
    assert computes_right(twin, twin) and sot.stats().graphs == 1
    assert computes_right(original, original) and not computes_right(original, twin)


@pytest.mark.parametrize(
    ("make", "input_spec"),
    [
        *((make, SPEC) for make in WAYS.values()),
        (Decorated, None),
        (lambda: to_static(Net(), SPEC), None),
        (lambda: called(to_static(Net())), None),
    ],
)
def test_paddle_jit_save(make, input_spec, tmp_path):
    layer = make()
    paddle.jit.save(layer, str(tmp_path / "m"), input_spec=input_spec)
    assert computes_right(paddle.jit.load(str(tmp_path / "m")), layer)
    assert computes_right(layer, layer)


@every_way
def test_as_a_sublayer_of_plain_translated_and_saved_models(make, tmp_path):
    layer = make()
    outer = nn.Sequential(layer)
    paddle.jit.save(outer, str(tmp_path / "m"), input_spec=SPEC)
    for function in (outer, sot.symbolic_translate(outer), paddle.jit.load(str(tmp_path / "m"))):
        assert computes_right(function, layer)
    assert sot.stats().internal_errors == 0


@every_way
def test_summary_and_the_high_level_model(make):
    def fit(layer):
        assert paddle.summary(layer, (4, 2)) == {"total_params": 9, "trainable_params": 9}
        model = paddle.Model(layer)
        model.prepare(paddle.optimizer.SGD(0.1, parameters=layer.parameters()), nn.MSELoss())
        data = paddle.io.TensorDataset([paddle.arange(16.0).reshape([8, 2]) / 16, paddle.ones([8, 3])])
        model.fit(data, batch_size=4, epochs=3, verbose=0, shuffle=False)
        return model.predict(paddle.io.TensorDataset([paddle.ones([1, 2])]), verbose=0)

    plain, fast = Net(), make()
    fast.set_state_dict(plain.state_dict())
    np.testing.assert_allclose(fit(fast), fit(plain), atol=1e-5)
    assert sot.stats().cache_hits >= 5


@pytest.mark.needs_paddle_3_3("cannot pickle a parameter")
def test_pickles_name_only_what_later_releases_must_keep():
    class Names(pickle.Unpickler):
        found = set()

        def find_class(self, module, name):
            self.found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Names(io.BytesIO(pickle.dumps([make() for make in WAYS.values()]))).load()
    ours = {name for name in Names.found if name.startswith("sot")}
    assert ours == {"sot_executor.api.symbolic_translate", "sot_executor.drop_in._bind"}


def paddles_force_dynamic(target):
    return paddle.jit.marker.force_dynamic(target)


@pytest.mark.parametrize(
    "mark", [sot.force_dynamic, sot.not_to_static, sot.not_to_static(), paddle.jit.not_to_static, paddles_force_dynamic]
)
def test_marked_code_is_left_to_the_interpreter(mark):
    @mark
    def function(x):
        return x + 1, sot.psdb.in_sot()

    @mark
    class Marked(nn.Layer):
        def forward(self, x):
            return x + 1, sot.psdb.in_sot()

    for callee in (function, Marked()):
        report = sot.explain(lambda x: (callee(x * 2)[1], sot.psdb.in_sot()))(paddle.ones([1]))
        assert (report.result, [each.id for each in report.breaks]) == ((False, True), ["left-to-interpreter"])
        assert sot.symbolic_translate(callee)(paddle.ones([1]))[1] is False
    with sot.enabled():
        assert function(paddle.ones([1]))[1] is False
        assert Marked()(paddle.ones([1]))[1] is False


def test_paddles_not_to_static_in_an_installed_library_is_honoured(tmp_path, monkeypatch):
    (tmp_path / "marked_library-1.0.dist-info").mkdir()
    (tmp_path / "marked_library").mkdir()
    (tmp_path / "marked_library" / "__init__.py").write_text(
        "import paddle\n@paddle.jit.not_to_static\ndef f(x):\n    return x + 1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import marked_library

    with pytest.raises(sot.GraphBreakError, match="marked with"):
        sot.symbolic_translate(marked_library.f, fullgraph=True)(paddle.ones([1]))
    sot.export(marked_library.f, paddle.ones([1]), tmp_path / "model")  # as `paddle.jit.save` does


def test_a_replaced_forward_of_paddles_own_layer_is_captured_despite_the_mark(monkeypatch):
    monkeypatch.setattr(nn.Identity, "forward", paddle.jit.not_to_static(lambda self, x: x + 1))
    assert sot.symbolic_translate(nn.Identity(), fullgraph=True)(paddle.ones([1])).item() == 2


class Branching(nn.Layer):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


def test_full_graph_makes_a_break_an_error_that_names_the_line(duplicate):
    layer = to_static(Branching(), full_graph=True)
    for strict in (layer, duplicate(layer), to_static(functools.partial(Branching()), full_graph=True)):
        with pytest.raises(sot.GraphBreakError, match=f"py:{Branching.forward.__code__.co_firstlineno + 1}: "):
            strict(paddle.ones([1]))
    assert to_static(Branching(), full_graph=False)(paddle.ones([1])).item() == 2


def test_only_functions_and_layer_classes_can_be_marked():
    with pytest.raises(TypeError, match="not Net"):
        sot.force_dynamic(Net())
