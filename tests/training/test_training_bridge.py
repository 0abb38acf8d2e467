"""The bridge's own node, apart from any compiled code."""

import signal
import subprocess
import sys
import weakref

import paddle
import pytest

from sot_executor.paddle_abi import bridge

pytestmark = pytest.mark.needs_paddle_3_3("keeps its own nodes")


def leaf():
    return paddle.to_tensor([1.0, 2.0], stop_gradient=False)


def doubled(x, watched=(), backward=lambda gradient, _: [gradient.detach() * 2]):
    versions = bridge.versions_of(watched)
    return bridge.attach(
        x.detach() * 2, [x], lambda *args: backward(*args) if bridge.versions_of(watched) == versions else None
    )


def test_it_is_available():
    assert bridge.is_available()


@pytest.mark.parametrize(
    ("kind", "reported"), [(ZeroDivisionError, OSError), (RuntimeError, RuntimeError), (MemoryError, MemoryError)]
)
def test_an_exception_is_reported_once_and_the_node_survives(kind, reported):
    x, errors = leaf(), [kind("the cause")]

    def backward(gradient, _):
        if errors:
            raise errors[0]
        return [gradient * 2]

    y = doubled(x, backward=backward)
    with pytest.raises(reported, match=f"{kind.__name__}: the cause"):
        y.backward()
    errors.clear()
    y.backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), TimeoutError("too slow"), SystemExit(3)])
def test_what_a_signal_raises_arrives_after_the_whole_pass_as_in_eager_code(error):
    def handler(*_):
        raise error

    def backward(gradient, _):
        while signals:
            signal.raise_signal(signals.pop())
        return [gradient * 2]

    x, signals = leaf(), [signal.SIGUSR1]
    y = doubled(doubled(x), backward=backward)
    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(type(error)) as caught:
            y.backward()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert caught.value is error
    assert x.grad.tolist() == [4, 4]


def test_an_overwritten_tensor_is_paddles_error():
    x, saved = leaf(), paddle.ones([1])
    y = doubled(x, [saved])
    saved.scale_(2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    assert x.grad is None


def test_inputs_that_need_no_gradient_get_no_node():
    x = leaf()
    assert doubled(x.detach()).stop_gradient
    with paddle.no_grad():
        assert doubled(x).grad_fn is None


def test_passes_leak_no_references():
    x, given, seen = leaf(), paddle.ones([2]), []

    def backward(gradient, _):
        seen.append(weakref.ref(gradient))
        return [given]

    y = bridge.attach(x.detach() * 2, [x], backward)
    before = sys.getrefcount(given), sys.getrefcount(backward)
    for _ in range(5):
        y.backward(retain_graph=True)
        paddle.grad(y, x)
    assert (sys.getrefcount(given), sys.getrefcount(backward)) == before
    assert len(seen) == 10 and not any(alive() for alive in seen)
    y.backward()
    assert sys.getrefcount(backward) == before[1] - 1


FIRST_USE = """
import paddle, sot
from sot_executor.paddle_abi import bridge

packed = []
with paddle.autograd.saved_tensors_hooks(packed.append, packed.pop):
    assert bridge.is_available()
x = paddle.to_tensor([1.0], stop_gradient=False)
y = bridge.attach(paddle.ones([1]), [x], lambda g, _: None)
kept_until_exit = bridge.attach(paddle.ones([1]), [x], lambda g, _: [g])
try:
    y.backward()
except RuntimeError:
    print(len(packed))
"""


def test_a_users_hooks_do_not_see_the_first_use():
    done = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, text=True, check=True)
    assert done.stdout == "0\n"
