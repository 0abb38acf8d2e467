"""A write raises or takes effect, and a layer that cannot be frozen is refused with the cause."""

import copy
import gc
import threading
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

import sot
from sot_kernels.transforms import hoisting


@pytest.fixture
def frozen():
    layer = sot.freeze(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1D(64)), precision="int8")
    layer.answer = [layer(paddle.ones([2, 64])) for _ in range(2)][-1].numpy()
    return layer


def assert_unchanged(frozen):
    assert np.array_equal([frozen(paddle.ones([2, 64])) for _ in range(2)][-1], frozen.answer)


ZEROS = np.zeros([64, 64], "float32")
REFUSED = {
    "train": lambda f: f.train(),
    "train of a part": lambda f: f[1].train(),
    "train of a holder": lambda f: nn.Sequential(f).train(),
    "set_state_dict": lambda f: f.set_state_dict({}),
    "set_state_dict of a holder": lambda f: (holder := nn.Sequential(f)).set_state_dict(holder.state_dict()),
    "to": lambda f: f.to(dtype="float64"),
    "to of a holder": lambda f: nn.Sequential(f).to(dtype="float64"),
    "astype": lambda f: f[0].astype("float64"),
    "assignment": lambda f: setattr(f[0], "weight", nn.Linear(64, 64).weight),
    "deletion": lambda f: delattr(f[0], "bias"),
    "set_value": lambda f: f[0].weight.set_value(ZEROS),
    "setitem": lambda f: f[0].bias.__setitem__(0, 1.0),
    "in-place method": lambda f: f[1]._mean.zero_(),
    "stop_gradient": lambda f: setattr(f[0].weight, "stop_gradient", False),
    "data": lambda f: setattr(f[0].weight, "data", paddle.zeros([64, 64])),
}


@pytest.mark.parametrize("write", REFUSED)
def test_a_write_is_refused(write, frozen):
    with pytest.raises(sot.FrozenError, match="freeze again"):
        REFUSED[write](frozen)
    assert_unchanged(frozen)


UNSTOPPABLE = {
    "op": lambda w: paddle.assign(paddle.zeros([64, 64]), w),
    "one element of a view": lambda w: w[3].__setitem__(5, 9.0),
    "detached": lambda w: w.detach().set_value(ZEROS),
    "initializer": nn.initializer.Constant(1.0),
    "dense tensor": lambda w: w.get_tensor().set(ZEROS, paddle.CPUPlace()),
    "other memory": lambda w: paddle.zeros([64, 64])._share_buffer_to(w),
}


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("write", UNSTOPPABLE)
def test_a_write_that_cannot_be_stopped_is_reported_by_the_next_call(write, is_held, frozen):
    weight = frozen[0].weight
    before = weight.numpy()
    UNSTOPPABLE[write](weight)
    weight = weight if is_held else None
    with pytest.raises(sot.FrozenError, match=r"a write to 0\.weight has had no effect"):
        frozen(paddle.ones([2, 64]))
    assert_unchanged(frozen)
    assert np.array_equal(frozen[0].weight, before)


def test_a_view_that_outlives_its_weight_is_still_watched(frozen):
    row, other = frozen[0].weight[3], frozen[0].weight[3]
    assert row.data_ptr() == other.data_ptr()
    assert_unchanged(frozen)
    row[5] = 9.0
    with pytest.raises(sot.FrozenError, match=r"a write to 0\.weight has had no effect"):
        frozen(paddle.ones([2, 64]))
    assert_unchanged(frozen)
    assert frozen[0].weight[3, 5] != 9


def test_a_dense_tensor_keeps_its_weight_alive(frozen):
    weight = weakref.ref(held := frozen[0].weight)
    dense, held = held.value().get_tensor(), None
    assert weight() is not None and np.array_equal(np.array(dense), frozen[0].weight)
    del dense
    assert weight() is None


def test_a_forward_that_writes_a_weight_is_told():
    class Writing(nn.Linear):
        def forward(self, x):
            paddle.assign(self.bias + 1, self.bias)
            return x + 1

    frozen, told = sot.freeze(Writing(4, 4)), 0
    for _ in range(6):
        try:
            frozen(paddle.ones([4]))
        except sot.FrozenError:
            told += 1
    assert told == 3


def test_copies_of_weights_are_ordinary(frozen):
    for weight in (copy.deepcopy(frozen[0].weight), frozen[0].weight.clone()):
        weight.set_value(ZEROS)
    assert_unchanged(frozen)


class Stateful(nn.Layer):
    def __init__(self):
        super().__init__()
        self.cache, self.angles = paddle.zeros([200, 100]), paddle.arange(20000.0).reshape([200, 100]).cos()

    def forward(self, x):
        self.cache[0] += x
        return self.cache[0] + self.angles[1]


def test_buffers_can_be_written_and_equal_tables_are_stored_once():
    model, x = nn.Sequential(Stateful(), Stateful()), paddle.ones([100])
    frozen = sot.freeze(model)
    assert frozen[0].angles is frozen[1].angles and frozen[0].cache is not frozen[1].cache
    for step in range(6):
        if step == 3:
            frozen[1].angles = model[1].angles = paddle.ones([2, 100])
        assert np.allclose(frozen(x), model(x))


def test_constants_are_shared_between_translations_and_freed_with_the_layer():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x + self.weight.exp()

    gc.collect()
    before, frozen = len(hoisting._results), sot.freeze(Scaled(64, 64))
    outer = sot.symbolic_translate(lambda layer, x: layer(x))
    for call in (frozen, lambda x: outer(frozen, x)):
        for shape in [[64], [64], [1, 64], [1, 64]]:
            call(paddle.ones(shape))
    assert len(hoisting._results) == before + 1
    stored = weakref.ref(frozen.weight.frozen_weight.stored)
    frozen = call = None
    for _ in range(2):
        gc.collect()
    assert stored() is None and len(hoisting._results) == before


def with_weight(value):
    layer = nn.Sequential(nn.Linear(64, 64))
    layer[0].weight.set_value(np.where(np.eye(64), value, 0).astype("float32"))
    return layer


def with_attribute(name, value):
    layer = type("Odd", (nn.Linear,), {name: value} if callable(value) else {})(2, 2)
    vars(layer).setdefault("held", value)
    return layer


@pytest.mark.parametrize(
    ("layer", "precision", "message"),
    [
        (with_weight(1), "int3", "'float32', 'bfloat16', 'int8', 'int4'"),
        (with_weight(1), ["int8"], "there is no precision"),
        (with_weight(np.nan), "int8", r"0\.weight cannot be frozen: .* not all finite"),
        (with_weight(np.inf), "float32", r"0\.weight cannot be frozen: .* not all finite"),
        (with_attribute("eval", lambda self: self), "int8", "it is still training"),
        (with_attribute("eval", lambda self: 1 / 0), "int8", "raised ZeroDivisionError"),
        (with_attribute("lock", threading.Lock()), "int8", "cannot be copied"),
        (with_attribute("__deepcopy__", lambda self, memo: self), "int8", "shares its layers"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_the_original(layer, precision, message):
    before = [weight.numpy().tobytes() for weight in layer.parameters()]
    with pytest.raises(ValueError, match=message):
        sot.freeze(layer, precision=precision)
    assert layer.training and [weight.numpy().tobytes() for weight in layer.parameters()] == before


def test_only_a_layer_that_is_not_frozen_can_be_frozen(frozen):
    with pytest.raises(TypeError, match="needs a Layer"):
        sot.freeze(frozen.forward)
    with pytest.raises(sot.FrozenError, match="frozen already"):
        sot.freeze(frozen)
