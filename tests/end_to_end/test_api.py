import functools
import inspect
import threading

import paddle
import pytest
from paddle import nn

import sot


@sot.symbolic_translate
def scaled(x: paddle.Tensor, factor: int = 2) -> paddle.Tensor:
    """Scales."""
    return x * factor


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(2, 2), nn.BatchNorm1D(2)

    def forward(self, x):
        return self.norm(self.linear(x))

    def twice(self, x):
        return self(self(x))


def ones():
    return paddle.ones([2])


def test_a_function_keeps_its_name_docstring_and_signature():
    assert (scaled.__name__, scaled.__doc__, scaled.__module__) == ("scaled", "Scales.", __name__)
    assert list(inspect.signature(scaled).parameters) == ["x", "factor"]
    assert paddle.no_grad()(scaled)(ones(), factor=3).tolist() == [3, 3]


def test_methods_of_every_kind():
    class Ops:
        factor = 3

        @sot.symbolic_translate
        def method(self, x):
            return x * self.factor

        @sot.symbolic_translate(fullgraph=True)
        @classmethod
        def of_class(cls, x):
            return x * cls.factor

        @sot.symbolic_translate
        @staticmethod
        def static(x):
            return x * 3

    calls = [Ops().method, Ops.of_class, Ops().of_class, Ops.static, Ops().static]
    assert [call(ones()).tolist() for call in calls] == [[3, 3]] * 5
    assert sot.stats().graphs == 3


class Triple:
    def __call__(self, x):
        return x * 3


@pytest.mark.parametrize(
    "target",
    [
        Triple(),
        Triple().__call__,
        functools.partial(paddle.scale, scale=3.0),
        functools.partial(paddle._C_ops.multiply, paddle.full([2], 3.0)),
    ],
)
def test_any_callable(target):
    fast = sot.symbolic_translate(target, fullgraph=True)
    assert [fast(ones()).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert sot.stats().cache_hits == 1


def test_a_callable_in_c_runs_as_it_is():
    assert sot.symbolic_translate(next)(iter("ab")) == "a"
    assert sot.symbolic_translate(open)(__file__).close() is None


@pytest.mark.parametrize(
    ("target", "options", "error", "complaint"),
    [
        (3, {}, TypeError, "callable, not int"),
        (None, {}, TypeError, "callable, not NoneType"),
        (abs, {"backend": "nativ"}, ValueError, "no backend 'nativ': use 'native'"),
        (abs, {"fullgraph": "yes"}, TypeError, "fullgraph must be"),
        (abs, {"dynamic": 1}, TypeError, "dynamic must be"),
    ],
)
def test_bad_arguments_are_named(target, options, error, complaint):
    with pytest.raises(error, match=complaint):
        sot.symbolic_translate(target, **options)


def test_decorated_functions_do_not_share_a_cache():
    space = {"paddle": paddle}
    for n in range(25):
        exec(f"@paddle.no_grad()\ndef f(x):\n    return x + {n}", space)
        assert [sot.symbolic_translate(space["f"])(ones()).tolist() for _ in range(2)] == [[n + 1] * 2] * 2
    assert (sot.stats().translations, sot.stats().cache_hits) == (25, 25)


def test_a_layer_shares_its_state_and_leaves_the_original_alone():
    net, x = Net(), paddle.rand([4, 2])
    before = dict(vars(net))
    fast = sot.symbolic_translate(net)
    assert isinstance(fast, Net) and fast is not net
    assert type(net) is Net and vars(net).keys() == before.keys()
    assert list(fast.state_dict()) == list(net.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), net.parameters(), strict=True))
    fast.eval()
    assert not net.training and not net.norm.training
    net(x)
    assert sot.stats().translations == 0
    assert paddle.allclose(fast.twice(x), net.twice(x), atol=1e-6)
    assert sot.stats().graphs > 0
    net.train()
    assert fast.training


def test_a_layer_can_be_copied_and_pickled(duplicate):
    fast, x = sot.symbolic_translate(Net(), backend="replay"), paddle.rand([4, 2])
    fast.eval()
    expected = fast(x)
    twin = duplicate(fast)
    fast.linear.weight.set_value(paddle.zeros([2, 2]))
    sot.reset()
    assert all(paddle.allclose(twin(x), expected) for _ in range(2))
    assert (sot.stats().graphs, sot.stats().native_runs) == (1, 0)


def test_a_translated_sublayer_joins_its_callers_graph():
    inner, x = nn.Linear(2, 2), paddle.rand([4, 2])
    outer = nn.Sequential(sot.symbolic_translate(inner), nn.ReLU())
    assert list(outer.state_dict()) == ["0.weight", "0.bias"]
    assert paddle.allclose(sot.symbolic_translate(outer, fullgraph=True)(x), nn.functional.relu(inner(x)))
    assert sot.stats().graphs == 1


def test_wrapping_a_layer_does_not_announce_a_subclass():
    class Registered(nn.Layer):
        known = []

        def __init_subclass__(cls):
            Registered.known.append(cls)

    sot.symbolic_translate(Registered())
    assert Registered.known == []


def test_enabled_translates_layers_and_functions_of_tensors():
    def of_tensor(batch):
        return batch["x"] + 1, sot.psdb.in_sot()

    def of_number(n):
        return n + 1, sot.psdb.in_sot()

    layer, x = nn.Linear(2, 2), paddle.rand([3, 2])
    with sot.enabled():
        results = [layer(x) for _ in range(3)]
        assert of_tensor({"x": x})[1] is True
        assert of_number(1) == (2, False)
    assert of_tensor({"x": x})[1] is False
    assert all(paddle.allclose(result, layer(x)) for result in results)
    assert (sot.stats().translations, sot.stats().cache_hits) == (2, 2)


def test_enabled_is_local_to_its_thread():
    seen = []
    with sot.enabled():
        thread = threading.Thread(target=lambda x: seen.append(sot.psdb.in_sot()), args=(ones(),))
        thread.start()
        thread.join()
    assert seen == [False]


def test_enabled_survives_breaks_fallbacks_and_translated_functions():
    def f(x):
        y = scaled(x) if x.sum() > 0 else x
        sot.psdb.fallback()
        return y + 1

    with sot.enabled():
        assert [f(ones() * sign).tolist() for sign in (1, -1, 1)] == [[3, 3], [0, 0], [3, 3]]
        assert scaled(ones()).tolist() == [2, 2]
    assert sot.stats().internal_errors == 0


@pytest.mark.needs_paddle_3_3("has small graphs replayed")
def test_reset_empties_the_caches_and_zeroes_the_counters():
    zero = sot.stats()
    for _ in range(3):
        scaled(ones())
    stats = sot.stats()
    assert (stats.translations, stats.graphs, stats.cache_hits, stats.native_runs) == (1, 1, 2, 2)
    sot.reset()
    assert sot.stats() == zero
    scaled(ones())
    assert (sot.stats().translations, sot.stats().cache_hits) == (1, 0)
