import numpy as np
import paddle
import pytest

import sot
from sot_executor.backends.native import compile_native, replayed_nodes
from sot_executor.paddle_abi import engine
from sot_executor.paddle_abi.tensors import native_runs


class Trained:
    """A function whose backward pass is compiled, once it has been called."""

    def __init__(self, function, **options):
        sot.reset()
        self.function = function
        self.left_to_paddle = []  # the ops that need gradients and are in no region
        self.fast = sot.symbolic_translate(lambda *args: function(*args), backend=self._backend, **options)  # noqa: PLW0108

    def _backend(self, graph, inputs):
        needs_gradient = [node for node in replayed_nodes(graph) if not all(x.stop_gradient for x in node.results())]
        self.left_to_paddle += [node.op for node in needs_gradient]
        return compile_native(graph, inputs)

    def agrees(self, scenario, *, rtol=1e-4, atol=1e-5, compiled=True):
        """`scenario(function)` gives the same on a cache hit as it does eagerly."""
        results, before = [], native_runs()
        for function in (self.function, self.fast, self.fast):
            paddle.seed(0)
            results.append(paddle.utils.flatten(scenario(function)))
        assert len(results[0]) == len(results[-1])
        for position, (want, got) in enumerate(zip(results[0], results[-1])):
            if isinstance(want, paddle.Tensor):
                assert isinstance(got, paddle.Tensor), f"result {position}"
                assert (got.dtype, got.shape, got.stop_gradient) == (want.dtype, want.shape, want.stop_gradient)
                np.testing.assert_allclose(got.numpy(), want.numpy(), rtol, atol, err_msg=f"result {position}")
            else:
                assert got == want, f"result {position}"
        if compiled and engine.pack_hook() is not None:
            assert not self.left_to_paddle and native_runs() > before


@pytest.fixture(scope="session")
def trained():
    return Trained


@pytest.fixture(autouse=True, scope="module")
def compile_every_region():
    """Small regions would not pay, but the tests should reach the same code. Faults must not hide in replay."""
    with pytest.MonkeyPatch.context() as patch, sot.override(strict_mode=True):
        patch.setattr("sot_executor.backends.native.planning._FOR_A_NODE", 1000)
        yield
