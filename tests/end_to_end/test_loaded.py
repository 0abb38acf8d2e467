"""Models from `paddle.jit.load`, beside Paddle's own executor."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec

import sot


@pytest.fixture
def load(tmp_path):
    def save_and_load(model, *shapes, dtype="float32"):
        specs = [InputSpec(shape, dtype) for shape in shapes]
        paddle.jit.save(paddle.jit.to_static(model, specs, full_graph=True), str(tmp_path / "model"))
        return paddle.jit.load(str(tmp_path / "model"))

    sot.reset()
    return save_and_load


def assert_same(fast, loaded, *args):
    found, expected = fast(*args), loaded(*args)
    assert type(found) is type(expected)
    for ours, theirs in zip(*([x] if isinstance(x, paddle.Tensor) else x for x in (found, expected)), strict=True):
        assert (ours.dtype, ours.shape, ours.stop_gradient) == (theirs.dtype, theirs.shape, theirs.stop_gradient)
        assert ours.is_contiguous() and ours.is_leaf
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-5)


class Pyramid(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2D(3, 8, 3, 2, 1), nn.BatchNorm2D(8), nn.Hardswish())
        self.head = nn.Linear(11, 4)

    def forward(self, x):
        batch, _, height, width = x.shape
        features = paddle.concat([x, F.interpolate(self.down(x), [height, width])], 1)
        rows = features.reshape([batch, 11, height * width]).transpose([0, 2, 1])
        return self.head(rows)[:, 1:] + paddle.arange(height * width - 1).astype("float32")[:, None], rows


def test_one_graph_serves_every_size(load):
    loaded = load(Pyramid(), [None, 3, None, None])
    fast = sot.symbolic_translate(loaded, fullgraph=True)
    for shape in ([2, 3, 8, 6], [3, 3, 4, 10], [4, 3, 6, 12], [5, 3, 10, 4]):
        assert_same(fast, loaded, paddle.randn(shape))
    assert sot.stats().translations == 2 and sot.stats().native_runs


def test_weights_are_live_and_arrays_are_taken(load):
    loaded = load(nn.Linear(4, 2), [None, 4])
    fast = sot.symbolic_translate(loaded, fullgraph=True)
    for _ in range(3):
        loaded.set_state_dict({name: x + 1 for name, x in loaded.state_dict().items()})
        assert_same(fast, loaded, np.ones([3, 4], "float32"))


class Control(nn.Layer):
    def forward(self, x):
        steps = paddle.zeros([], "int64")
        seen = paddle.tensor.create_array("float32")  # for a list, Paddle's converter reads memory that it has freed
        while x.abs().max() > 1:
            x = x * 0.5 if x.sum() > 0 else x * -0.25
            steps += 1
        for at in range(x.shape[0]):
            paddle.tensor.array_write(x[at] * 2, paddle.tensor.array_length(seen), seen)
        return paddle.stack(seen), steps


def test_branches_loops_and_lists(load):
    loaded = load(Control(), [None, 4])
    fast = sot.symbolic_translate(loaded)
    for rows, scale in ((2, 0.1), (3, 30), (2, -30), (4, 100), (3, -5)):
        assert_same(fast, loaded, paddle.randn([rows, 4]) * scale)
    assert sot.stats().native_runs and not sot.stats().fallbacks


class Writing(nn.Layer):
    def forward(self, x):
        y = x * 2
        row = y[0]
        y[:, 1] = 7
        return y, row, x.reshape([-1])


def test_a_slice_is_a_copy_as_in_a_static_program(load):
    loaded, x = load(Writing(), [None, 4]), paddle.randn([3, 4])
    fast = sot.symbolic_translate(loaded, fullgraph=True)
    for _ in range(3):
        assert_same(fast, loaded, x)
        assert not fast(x)[2]._is_shared_buffer_with(x)


def test_errors_are_paddles_own(load):
    loaded = load(nn.Embedding(4, 2), [None], dtype="int64")
    fast = sot.symbolic_translate(loaded)
    with pytest.raises(Exception, match="embedding") as expected:
        loaded(paddle.to_tensor([9]))
    for _ in range(3):
        assert_same(fast, loaded, paddle.to_tensor([1]))
        with pytest.raises(expected.type):
            fast(paddle.to_tensor([9]))


class Printing(nn.Layer):
    def forward(self, x):
        return paddle.static.Print(x * 2)


def test_what_cannot_be_read_runs_as_it_did_and_explain_says_why(load):
    loaded, x = load(Printing(), [2]), paddle.ones([2])
    report = sot.explain(loaded)(x)
    assert [(each.id, "holds print" in each.reason) for each in report.breaks] == [("exported-model", True)]
    assert report.result.tolist() == [2, 2]


def test_training_is_left_to_paddle(load):
    loaded, x = load(nn.Linear(4, 2), [None, 4]), paddle.ones([3, 4])
    fast = sot.symbolic_translate(loaded)
    fast(x)
    fast.train()
    fast(x).sum().backward()
    assert [np.unique(each.grad.numpy()).tolist() for each in loaded.parameters()] == [[3], [3]]
