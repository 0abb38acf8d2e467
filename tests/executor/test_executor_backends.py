import warnings

import numpy as np
import paddle
import pytest

import sot
from sot_executor.backends import choices


def f(x):
    return x * 2 + 1


def ones():
    return paddle.ones([2])


def test_a_custom_backend_compiles_once_and_serves_every_hit():
    compiled, runs = [], []

    def backend(graph, example_inputs):
        compiled.append([tensor.tolist() for tensor in example_inputs])
        return lambda *inputs: runs.append(len(inputs)) or graph(*inputs)

    fast = sot.symbolic_translate(f, backend=backend)
    assert [fast(ones() * n).tolist() for n in (1, 2, 3)] == [[3, 3], [5, 5], [7, 7]]
    assert (compiled, runs) == ([[[1, 1]]], [1, 1])


def test_a_backend_that_tries_the_graph_leaves_no_trace(same_as_eager):
    def backend(graph, example_inputs):
        graph(*example_inputs)
        return graph

    def scenario(jit):
        counter = paddle.zeros([2])
        step = jit(lambda counter: counter.add_(paddle.rand([2])) + 1)
        return [step(counter) for _ in range(3)], counter, paddle.rand([1])

    same_as_eager(scenario, backend=backend)


def test_backends_do_not_share_entries():
    replayed = sot.symbolic_translate(f, backend="replay")
    wrong = sot.symbolic_translate(f, backend=lambda graph, _: lambda x: (x,))
    assert [g(ones()).tolist() for g in (replayed, wrong, replayed, wrong)] == [[3, 3], [3, 3], [3, 3], [1, 1]]


@pytest.mark.parametrize(("backend", "runs"), [("native", 2), ("replay", 0)])
@pytest.mark.needs_paddle_3_3("has small graphs replayed")
def test_the_setting_chooses_the_backend(backend, runs):
    with sot.override(backend=backend):
        assert [sot.symbolic_translate(f)(ones()).tolist() for _ in range(3)] == [[3, 3]] * 3
    assert sot.stats().native_runs == runs


def test_without_the_kernel_compiler_graphs_are_replayed(monkeypatch):
    monkeypatch.setattr(choices, "native_backend", lambda: None)
    assert [sot.symbolic_translate(f)(ones()).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert (sot.stats().native_runs, sot.stats().internal_errors) == (0, 0)


def _fails_to_compile(graph, example_inputs):
    raise ZeroDivisionError("compiling")


def _fails_to_run(graph, example_inputs):
    def run(*inputs):
        paddle.rand([1])
        raise ZeroDivisionError("running")

    return run


BROKEN = [_fails_to_compile, _fails_to_run, lambda graph, _: None, lambda graph, _: lambda x: ()]


@pytest.mark.parametrize("backend", BROKEN)
def test_a_broken_backend_costs_one_warning(backend):
    def noisy(x):
        return x + paddle.rand([2])

    expected = [noisy(ones()).tolist() for _ in range(4)]
    paddle.seed(0)
    fast = sot.symbolic_translate(noisy, backend=backend)
    with pytest.warns(sot.TranslationWarning, match="internal error") as caught:
        assert [fast(ones()).tolist() for _ in range(4)] == expected
    assert (len(caught), sot.stats().internal_errors) == (1, 1)


@pytest.mark.parametrize("backend", BROKEN)
def test_a_broken_backend_raises_in_strict_mode(backend):
    fast = sot.symbolic_translate(f, backend=backend)
    with sot.override(strict_mode=True), pytest.raises(sot.InternalError):
        for _ in range(2):
            fast(ones())


def test_the_users_error_on_a_hit_is_not_blamed_on_the_backend():
    fast = sot.symbolic_translate(lambda x, i: paddle.gather(x * 2, i), backend=lambda graph, _: lambda *a: graph(*a))
    fast(ones(), paddle.to_tensor([0]))
    with warnings.catch_warnings(), pytest.raises((IndexError, ValueError)):
        warnings.simplefilter("error")
        fast(ones(), paddle.to_tensor([5]))
    assert sot.stats().internal_errors == 0


def test_arrays_are_inputs_and_never_constants():
    seen = []

    def backend(graph, example_inputs):
        seen.extend(example_inputs)
        return graph

    array = np.ones((1025, 1024), "float32")
    fast = sot.symbolic_translate(lambda: paddle.to_tensor(array) + 1, backend=backend, fullgraph=True)
    assert float(fast().max()) == 2
    array[-1, -1] = 6
    assert float(fast().max()) == 7
    assert [item is array for item in seen] == [True]
    assert sot.stats().translations == 1
