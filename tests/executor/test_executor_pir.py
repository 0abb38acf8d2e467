import contextlib
import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle import nn

import sot
from sot_executor.backends.pir.static_mode import building


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (2 - x) / 3 + x**2 @ x.T @ x,
        lambda x: x.reshape([x.shape[0] * 2, -1])[1:, ::2].sum(axis=0) / x.shape[0],
        lambda x: paddle.concat([x, paddle.zeros([x.shape[0], 1])], axis=1).argmax(axis=-1) > 1,
        lambda x: x + paddle.to_tensor(np.arange(4, dtype="float32")),
        paddle.no_grad()(lambda x: (x * 2).add_(x)),
    ],
)
def test_graphs_run_on_the_static_executor_at_every_size(same_as_eager, function):
    stats = same_as_eager(lambda jit: [jit(function)(paddle.rand([n, 4])) for n in (2, 2, 3, 4, 5)], backend="pir")
    assert stats.pir_runs == stats.cache_hits == 3


def test_a_strided_argument_stays_a_view(same_as_eager):
    def scenario(jit):
        fast, base = jit(lambda x: x * 3), paddle.rand([2, 3])
        column = base[:, 1]
        return [(fast(column), base.scale_(2.0).clone()) for _ in range(4)]

    assert same_as_eager(scenario, backend="pir").pir_runs == 3


def test_weights_are_read_live(same_as_eager):
    def scenario(jit):
        net = nn.TransformerEncoderLayer(4, 2, 8)
        net.eval()
        fast, x, seen = paddle.no_grad()(jit(net)), paddle.rand([2, 3, 4]), []
        for _ in range(3):
            seen.append(fast(x))
            net.linear1.weight.set_value(paddle.rand([4, 8]))
        return seen

    assert same_as_eager(scenario, backend="pir").pir_runs == 2


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: x.scale_(2.0) + 1, "changes a tensor in place"),
        (lambda x: x + paddle.rand([4]), "draws random numbers"),
        (lambda x: (x[0], x + 1), "returns a view"),
    ],
)
def test_what_a_program_cannot_do_exactly_is_replayed_and_explained(same_as_eager, function, why):
    stats = same_as_eager(lambda jit: [jit(function)(paddle.rand([2, 4])) for _ in range(3)], backend="pir")
    assert stats.pir_runs == 2  # the addition
    assert why in str(sot.explain(function, backend="pir")(paddle.rand([2, 4])))


def test_an_error_in_an_unused_result_is_still_raised():
    fast = sot.symbolic_translate(lambda x, i: (paddle.gather(x, i), x + 1)[1], backend="pir")
    for _ in range(2):
        fast(paddle.ones([3]), paddle.to_tensor([0]))
    with pytest.raises((IndexError, ValueError)):
        fast(paddle.ones([3]), paddle.to_tensor([7]))
    assert (sot.stats().pir_runs, sot.stats().internal_errors) == (1, 0)


@pytest.mark.needs_paddle_3_3("has gradients replayed")
def test_gradients_run_on_the_static_executor(same_as_eager):
    def scenario(jit):
        net, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), []
        optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
        fast = jit(lambda x, unused: ((net(x) * x.detach()).mean(), unused > 0))
        for rows in (2, 2, 3, 4):
            x, unused = paddle.rand([rows, 4]), paddle.rand([1])
            x.stop_gradient = unused.stop_gradient = False
            loss, _ = fast(x, unused)
            loss.backward(retain_graph=True)
            loss.backward()
            seen.append((loss, x.grad.numpy(), unused.grad, [p.grad.numpy() for p in net.parameters()]))
            optimizer.step()
        return seen

    assert same_as_eager(scenario, backend="pir").pir_runs == 2


@pytest.mark.needs_paddle_3_3("has gradients replayed")
def test_higher_derivatives(same_as_eager):
    def scenario(jit):
        fast, seen = jit(lambda x: (paddle.tanh(x) * x).sum()), []
        for _ in range(2):
            x = paddle.rand([3])
            x.stop_gradient = False
            [first] = paddle.grad(fast(x) ** 2, x, create_graph=True)
            seen.append((first, paddle.grad(first.sum(), x)[0].numpy()))
        return seen

    assert same_as_eager(scenario, backend="pir").pir_runs == 1


@pytest.mark.parametrize(
    ("function", "is_saved"), [(lambda x: paddle.sin(x).sum(), True), (lambda x: (x + 1).sum(), False)]
)
@pytest.mark.needs_paddle_3_3("has gradients replayed")
def test_overwriting_an_input_fails_in_backward_only_if_eager_code_saves_it(function, is_saved):
    fast = sot.symbolic_translate(function, backend="pir")
    for _ in range(3):
        leaf = paddle.to_tensor([1.0], stop_gradient=False)
        x = leaf * 1
        loss = fast(x)
        x.scale_(2.0)
        with pytest.raises(RuntimeError) if is_saved else contextlib.nullcontext():
            loss.backward()
    assert sot.stats().pir_runs == 2


def test_threads_share_a_program(same_as_eager):
    def scenario(jit):
        fast = jit(lambda x: (x * 2 + 1).sum(0))

        def work(k):
            return [fast(paddle.full([64, 256], float(k * 100 + i)))[0].item() for i in range(100)]

        for _ in range(3):
            fast(paddle.ones([64, 256]))
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, range(4)))

    assert same_as_eager(scenario, backend="pir").pir_runs == 402


class Residual(nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(0.5), nn.Linear(4, 4), nn.BatchNorm1D(4))

    def forward(self, x):
        x = nn.functional.layer_norm(x, 4)
        hidden = paddle.concat([x + self.inner(x), x])
        return hidden.square().mean(), hidden


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.needs_paddle_3_3("has gradients replayed")
def test_training_runs_between_the_ops_that_are_replayed(same_as_eager, whole_step):
    def scenario(jit):
        net = Residual()
        optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
        forward = net if whole_step else jit(net)

        def step(x):
            loss, hidden = forward(x)
            [slope] = [None] if whole_step else paddle.grad(loss, hidden, retain_graph=True)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return slope

        seen = [(jit(step) if whole_step else step)(paddle.rand([5, 4])) for _ in range(4)]
        return seen, [value.numpy().round(3) + 1 for value in net.state_dict().values()]

    assert same_as_eager(scenario, backend="pir").pir_runs >= 6


def test_other_threads_stay_eager_while_a_program_is_built():
    with building(), ThreadPoolExecutor(1) as pool:
        assert not paddle.in_dynamic_mode()
        assert pool.submit(lambda: (paddle.in_dynamic_mode(), (paddle.ones([1]) + 1).item())).result() == (True, 2)
    assert paddle.in_dynamic_mode()


def test_a_forked_child_starts_an_executor_of_its_own():
    fast = sot.symbolic_translate(lambda x: x * 2 + 1, backend="pir")
    for _ in range(2):
        fast(paddle.ones([2]))

    def work():
        assert fast(paddle.ones([2])).tolist() == [3, 3] and sot.stats().pir_runs == 2
        sot.reset()
        gc.collect()

    gc.collect()  # an executor of Paddle's own that another test has dropped cannot be destroyed in a child
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
