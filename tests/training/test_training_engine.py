"""A compiled backward pass as Paddle's engine, and its users, see it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import sot
from sot_executor.paddle_abi import bridge
from sot_executor.paddle_abi.tensors import native_runs

needs_bridge = pytest.mark.skipif(not bridge.is_available(), reason="this Paddle keeps its own nodes")


def leaf(*shape, dtype="float32"):
    x = paddle.randn(shape, dtype)
    x.stop_gradient = False
    return x


def failure(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error)
    return None


def snapshot(*tensors):
    return [None if x.grad is None else x.grad.clone() for x in tensors]


def model(x, w, v):
    """`hidden` feeds `loss`, and both share a past with `side`, which alone depends on `v`."""
    trunk = paddle.sin(x @ w)
    hidden = paddle.tanh(trunk)
    return hidden, (hidden * hidden).sum(), (trunk * v).mean()


def inputs(dtype="float32"):
    return leaf(3, 4, dtype=dtype), leaf(4, 4, dtype=dtype), leaf(4, dtype=dtype)


def unused_output(f):
    leaves = inputs()
    f(*leaves)[1].backward()
    return snapshot(*leaves)


def shared_past_is_freed(f):
    leaves = inputs()
    _, loss, side = f(*leaves)
    loss.backward(retain_graph=True)
    first = snapshot(*leaves)
    loss.backward()
    return first, snapshot(*leaves), failure(side.backward), failure(loss.backward)


def many_passes(f):
    leaves = inputs()
    loss = f(*leaves)[1]
    found = []
    for _ in range(3):
        loss.backward(retain_graph=True)
        found += paddle.grad(loss, leaves[:2], retain_graph=True)
    loss.backward()
    return found, snapshot(*leaves), failure(paddle.grad, loss, leaves[0]), failure(loss.backward)


def pass_after_a_failed_one(f):
    leaves = inputs()
    loss = f(*leaves)[1]
    handles = [x.register_hook(lambda g: 1 / 0) for x in leaves]
    error = failure(loss.backward, retain_graph=True)
    for handle in handles:
        handle.remove()
    return error, paddle.grad(loss, leaves[:2])


def inputs_left_out(f):
    x, w, v = inputs()
    hidden = f(x, w, v)[0]
    return paddle.grad(hidden, w, retain_graph=True, no_grad_vars=x), paddle.grad(hidden, x, no_grad_vars=w)


def gradients_given_and_kept(f):
    leaves, seed, seen = inputs(), paddle.full([], 3.0), []
    loss = f(*leaves)[1]
    loss.retain_grads()
    loss.register_hook(seen.append)
    loss.backward(seed)
    return seed, seen, snapshot(loss, *leaves)


def overwritten_input_spoils_its_own_graph(f):
    w, v = inputs()[1:]
    first, second = paddle.randn([3, 4]), paddle.randn([3, 4])
    spoilt, whole = f(first, w, v)[1], f(second, w, v)[1]
    first.scale_(2.0)
    error = failure(spoilt.backward)
    whole.backward()
    return error, snapshot(w)


def accumulation(f):
    leaves = inputs()
    results = [f(leaves[0] * k, *leaves[1:]) for k in (1, 2)]
    (results[1][1] + results[0][2] + results[1][0].sum()).backward()
    return snapshot(*leaves)


def between_outputs(f):
    hidden, loss, side = f(*inputs())
    return paddle.grad(loss, hidden), paddle.grad(side, hidden, allow_unused=True)


def hooks(f):
    leaves, seen = inputs(), []
    hidden, loss, side = f(*leaves)
    hidden.retain_grads()
    for x in (hidden, *leaves):
        x.register_hook(lambda g: g * 3)
    leaves[1].register_hook(lambda g: seen.append(g.clone()))
    (loss + side).backward()
    return seen, snapshot(hidden, *leaves)


def hook_on_a_result_fails(f):
    leaves = inputs()
    loss = f(*leaves)[1]
    handle = loss.register_hook(lambda g: 1 / 0)
    error = failure(loss.backward)
    handle.remove()
    loss.register_hook(lambda g: g * 2)
    loss.register_hook(lambda g: g + 1)
    return error, paddle.grad(loss, leaves[:2])


def grad_leaves_the_graph_whole(f):
    leaves = inputs()
    loss = f(*leaves)[1]
    first = paddle.grad(loss, leaves[:2])
    return first, failure(loss.backward), snapshot(*leaves)


def overwritten_input_stops_grad(f):
    x, (w, v) = paddle.randn([3, 4]), inputs()[1:]
    loss = f(x, w, v)[1]
    x.scale_(2.0)
    return [failure(paddle.grad, loss, w) for _ in range(2)], failure(loss.backward), snapshot(w)


def pass_on_another_thread(f):
    leaves = inputs()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(f(*leaves)[1].backward).result()
    return snapshot(*leaves)


def scalars_gradient_has_an_axis(f):
    leaves = inputs()
    loss = f(*leaves)[1]
    given = paddle.grad(loss, leaves[:2], paddle.full([1], 3.0))
    loss.register_hook(lambda g: g * paddle.full([1], 2.0))
    loss.backward()
    return given, [x.grad.grad_fn for x in leaves[:2]], snapshot(*leaves)


def stopped_afterwards(f):
    leaves = inputs()
    _, loss, side = f(*leaves)
    leaves[0].stop_gradient = True
    (loss + side).backward()
    return snapshot(*leaves)


def output_updated_in_place(f):
    leaves = inputs()
    _, loss, side = f(*leaves)
    side.scale_(3.0).add_(loss).backward()
    return snapshot(*leaves)


def weights_change_before_backward(f):
    """An optimizer's step leaves no trace in the version, and Paddle then reads the new weights."""
    leaves = inputs()
    _, loss, side = f(*leaves)
    for x in leaves:
        x.set_value(paddle.randn(x.shape))
    (loss + side).backward()
    return snapshot(*leaves)


def strided_tensors(f):
    x, w, v = inputs()
    hidden, _, _ = f(x[::-1], w.T, v)
    hidden.backward(paddle.randn([4, 3]).T)
    return snapshot(x, w, v)


def third_derivative(f):
    leaves = inputs()
    results = [f(*leaves)[1]]
    for _ in range(2):
        results.append(paddle.grad((results[-1] * results[-1]).sum(), leaves[0], create_graph=True)[0])
    results[-1].sum().backward()
    return results, snapshot(*leaves)


def hooks_on_saved_tensors(f):
    leaves, packed = inputs(), []
    with paddle.autograd.saved_tensors_hooks(lambda x: packed.append(x.numpy()) or packed[-1], paddle.to_tensor):
        loss = f(*leaves)[1]
    f(*leaves)[2].backward()
    loss.backward()
    return [x.shape for x in packed], snapshot(*leaves)


@pytest.mark.parametrize(
    "scenario",
    [
        unused_output,
        shared_past_is_freed,
        many_passes,
        pass_after_a_failed_one,
        inputs_left_out,
        gradients_given_and_kept,
        overwritten_input_spoils_its_own_graph,
        accumulation,
        between_outputs,
        hooks,
        scalars_gradient_has_an_axis,
        hook_on_a_result_fails,
        grad_leaves_the_graph_whole,
        overwritten_input_stops_grad,
        pass_on_another_thread,
        stopped_afterwards,
        output_updated_in_place,
        weights_change_before_backward,
        strided_tensors,
        hooks_on_saved_tensors,
    ],
)
def test_engine_sees_no_difference(trained, scenario):
    trained(model).agrees(scenario)


@needs_bridge
def test_first_create_graph_is_answered_and_later_ones_use_paddles_nodes(trained):
    subject = trained(model)
    subject.fast(*inputs())
    paddle.seed(1)
    want = paddle.utils.flatten(third_derivative(model))
    for is_native in (True, False):
        before = native_runs()
        paddle.seed(1)
        got = paddle.utils.flatten(third_derivative(subject.fast))
        assert (native_runs() > before) == is_native
        assert [x is None or x.stop_gradient for x in got] == [x is None or x.stop_gradient for x in want]
        assert all(a is b or paddle.allclose(a, b, 1e-3, 1e-3) for a, b in zip(got, want))


def test_float64_is_not_rounded_on_the_way(trained):
    def scenario(f):
        leaves = inputs("float64")
        return paddle.grad(f(*leaves)[0], leaves[:2], paddle.randn([3, 4], "float64"))

    trained(model).agrees(scenario, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("function", [lambda x: paddle.sin(x) * x, lambda x: paddle.sin(x).sum() * x.sum()])
def test_py_layer_that_gives_no_gradient(trained, function):
    class First(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, a, b: a + b)
        backward = staticmethod(lambda context, g: (g, None))

    def scenario(f):
        x = leaf(3)
        First.apply(leaf(3), f(x)).backward()
        return x.grad

    trained(function).agrees(scenario)


def test_view_that_leaves_is_on_the_gradients_path(trained):
    def function(x):
        first, second = paddle.exp(x).unbind()
        return first, (first * second).sum()

    def scenario(f):
        x = leaf(2, 3)
        first, loss = f(x)
        return paddle.grad(loss, [first, x])

    trained(function).agrees(scenario)


def test_write_after_a_read_is_refused_as_in_eager(trained):
    def function(x, mask):
        y = paddle.sin(x * mask)
        mask.scale_(2.0)
        return y * mask

    trained(function).agrees(lambda f: failure(f(leaf(3), paddle.randn([3])).backward))


def test_dropout_keeps_its_random_stream(trained):
    def scenario(f):
        x = leaf(8, 8)
        f(x).backward()
        return x.grad, paddle.rand([2])

    trained(lambda x: F.dropout(paddle.sin(x) * x, 0.3).exp().sum()).agrees(scenario)


def test_sizes_and_numbers_that_vary(trained):
    def scenario(f):
        w = leaf(4, 4)
        for length in (2, 5, 3):
            f(leaf(2, length, 4), w, length / 2).backward()
        return w.grad

    trained(lambda x, w, k: F.softmax(x @ w * k, 1)[:, 1:].square().mean(), dynamic=True).agrees(scenario)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_recompute(trained, use_reentrant, inside):
    net = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 2))

    def recomputed(function, x):
        return recompute(function, x.sin(), use_reentrant=use_reentrant).square().sum()

    def scenario(f):
        net.clear_gradients()
        x = leaf(3, 4)
        (f(x) if inside else recomputed(f, x)).backward()
        return snapshot(x, *net.parameters())

    with sot.override(strict_mode=False):
        trained((lambda x: recomputed(net, x)) if inside else net).agrees(scenario, compiled=inside)


@needs_bridge
@pytest.mark.parametrize("ending", ["backward", "dropped", "updated in place", "grad"])
def test_saved_tensors_are_freed(trained, monkeypatch, ending):
    def normalised(x, w, v):
        return model(F.layer_norm(x, 4, v), w, v)

    subject, attach, passes = trained(normalised), bridge.attach, []
    subject.fast(*inputs())
    monkeypatch.setattr(bridge, "attach", lambda *args: passes.append(weakref.ref(args[-1])) or attach(*args))
    x, w, v = inputs()
    x = x * 1
    gc.disable()
    try:
        results = subject.fast(x, w, v)
        assert passes and all(alive() for alive in passes)
        if ending == "backward":
            (results[1] + results[2]).backward()
        else:
            if ending == "updated in place":
                x.add_(results[0])
            if ending == "grad":
                paddle.grad(results[1], [results[0], x])
                paddle.grad(v.sum(), v)  # Paddle keeps its last copy of a graph until the next
            del x, results
        assert not any(alive() for alive in passes)
    finally:
        gc.enable()
