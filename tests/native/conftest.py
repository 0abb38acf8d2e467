import numpy as np
import paddle
import pytest

import sot
from sot_executor.backends.native import compile_native, replayed_nodes
from sot_executor.paddle_abi.tensors import native_runs


class Compiled:
    """A function under the native backend, beside the eager one that it must match."""

    def __init__(self, function, **options):
        self.function = function
        self.replayed = []  # the ops that were left out of every region
        self.graphs = 0
        self.fast = sot.symbolic_translate(function, backend=self._backend, **options)

    def _backend(self, graph, inputs):
        self.graphs += 1
        self.replayed += [node.op for node in replayed_nodes(graph)]
        return compile_native(graph, inputs)

    def check(self, make_arguments, *, rtol=None, atol=0.0):
        """Compare results, arguments, strides, sharing and versions. Return how many regions ran in the last call."""
        expected = observe(self.function, make_arguments())
        self.fast(*make_arguments())
        before = native_runs()
        actual = observe(self.fast, make_arguments())
        assert len(actual) == len(expected)
        for position, ((got, got_facts), (want, want_facts)) in enumerate(zip(actual, expected)):
            assert got_facts == want_facts, f"tensor {position}"
            if want.dtype.kind != "f":
                np.testing.assert_array_equal(got, want, f"tensor {position}")
                continue
            tolerance = 200 * np.finfo(want.dtype).eps if rtol is None else rtol
            np.testing.assert_allclose(got, want, tolerance, atol, err_msg=f"tensor {position}")
            if not atol:
                zeros = want == 0
                np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]), f"tensor {position}")
        return native_runs() - before


def observe(function, arguments):
    tensors = [x for x in paddle.utils.flatten([function(*arguments), arguments]) if isinstance(x, paddle.Tensor)]

    def facts(x):
        strides = [stride for stride, size in zip(x.strides, x.shape) if size > 1]
        sharing = [(x is other, x._is_shared_buffer_with(other)) for other in tensors]
        return x.dtype, list(x.shape), x.stop_gradient, x.inplace_version, strides, sharing

    return [(np.array(x.numpy()), facts(x)) for x in tensors]


@pytest.fixture
def compiled():
    return Compiled
