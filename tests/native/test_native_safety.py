"""Memory and code stay valid while they are in use, and go when they are not. Results are ordinary tensors."""

import copy
import ctypes
import gc
import pickle
import threading
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot
from sot_executor.backends.native.binding import bind_program
from sot_executor.paddle_abi import tensors
from sot_kernels import Program, dim, ops, param
from sot_kernels.host import pool_functions

REPLACEMENTS = {
    "data": lambda x: setattr(x, "data", paddle.full(x.shape, 3.0)),
    "buffer": lambda x: paddle.full(x.shape, 3.0)._share_buffer_to(x),
    "nothing": lambda x: x._clear_data(),
}


def warm(function, *args):
    fast = sot.symbolic_translate(function)
    for _ in range(2):
        fast(*args)
    return fast


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_call_owns_the_memory_of_its_arguments_until_it_returns(replace):
    array = np.ones(4, "float32")
    x = paddle.base.core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)
    memory, seen = weakref.ref(array), []
    del array

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def run(*_):  # what another thread may do meanwhile
        replace(x)
        seen.append(memory() is not None)
        return 0

    functions = [ctypes.cast(run, ctypes.c_void_p).value, 0, *(code.address for code in pool_functions().values())]
    call = tensors.bind(functions, run, (0, 0), [tensors.Operand("float32", 1, False)], [], [4, 1 << 30], False, "")
    assert call(x) == ()
    assert seen == [True] and memory() is None


@pytest.mark.needs_paddle_3_3("keeps its own nodes")
@pytest.mark.parametrize("replace", ["data", "buffer"])
@pytest.mark.parametrize("which", range(3))
def test_a_backward_pass_reads_the_storage_that_eager_code_would(replace, which):
    def function(x, w):
        return ((x @ w).tanh() @ w).sin().exp()

    def gradients(run, change):
        paddle.seed(0)
        leaf, w = paddle.randn([64, 64]), paddle.randn([64, 64]) / 10
        leaf.stop_gradient = w.stop_gradient = False
        x = leaf * 1
        y = run(x, w)
        loss = y.sum()
        change((x, w, y)[which])
        loss.backward()
        return np.stack([leaf.grad.numpy(), w.grad.numpy()])

    fast = sot.symbolic_translate(function)
    gradients(fast, id)
    expected = gradients(function, REPLACEMENTS[replace])
    np.testing.assert_allclose(gradients(fast, REPLACEMENTS[replace]), expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(
    "use",
    [
        paddle.from_dlpack,
        lambda y: paddle.from_dlpack(paddle.utils.dlpack.to_dlpack(y[3:])),
        np.from_dlpack,
        pytest.param(lambda y: pickle.loads(pickle.dumps(y)), marks=pytest.mark.needs_paddle_3_3("pickles no tensor")),
        copy.deepcopy,
        lambda y: y.resize_([200, 200], fill_zero=True),
        lambda y: y.set_(paddle.ones([3])),
        lambda y: y.cast_("float64"),
        lambda y: (y.strides, y.offset, y.inplace_version, y.stop_gradient, y.is_leaf, str(y.layout), str(y.place)),
    ],
)
def test_results_serve_as_eager_ones_do(use):
    def function(x):
        return x * 2 + 1

    x = paddle.arange(128 * 128, dtype="float32").reshape([128, 128])
    fast = warm(function, x)
    found = [use(fast(x)) for _ in range(3)]
    del fast
    sot.reset()
    for result in found:
        assert isinstance(result, tuple) or np.array_equal(np.array(result), np.array(use(function(x))))
        assert not isinstance(result, tuple) or result == use(function(x))


def test_the_memory_of_a_result_is_used_again_after_its_last_view():
    x = paddle.ones([300, 300])
    fast = warm(lambda x: x * 2, x)
    view = paddle.from_dlpack(fast(x))[:1]
    address, others = view.data_ptr(), [fast(x) for _ in range(20)]
    assert address not in [y.data_ptr() for y in others]
    del view
    assert fast(x).data_ptr() == address


def test_a_lack_of_memory_leaves_the_arguments_unwritten():
    total = param("float32", [2])
    program = Program([total], [ops.broadcast(total, [dim("n"), dim("n"), 2])], {total: total + 1})
    x = paddle.zeros([2])
    assert bind_program(program, 0)(2**26, x) is None
    with pytest.raises(MemoryError):
        bind_program(program, 0, must_run=True)(2**26, x)
    assert x.tolist() == [0, 0]


def test_a_finalizer_can_call_a_region_in_its_own_cycle():
    class Cycle:
        def __del__(self):
            results.append(self.call(paddle.ones([5]))[0].tolist())

    x, cycle, results = param("float32", [5]), Cycle(), []
    cycle.call, cycle.itself = bind_program(Program([x], [x * 7]), 0), cycle
    del cycle
    gc.collect()
    assert results == [[7] * 5]


def test_a_dropped_function_gives_back_its_code():
    space = {}
    exec("def f(x): return (x * 2 + 1).tanh()", space)
    warm(space["f"], paddle.ones([4]))
    code = weakref.ref(space["f"].__code__)
    del space
    gc.collect()
    assert code() is None


def test_dropout_repeats_none_of_another_threads_draws():
    x, drawn = paddle.ones([8]), []
    fast = warm(lambda x: F.dropout(x * 2, 0.5) + 1, x)

    def draw():
        for _ in range(2000):
            drawn.extend(paddle.rand([16], "float64").tolist())

    thread = threading.Thread(target=draw)
    thread.start()
    while thread.is_alive():
        fast(x)
    assert len(drawn) - len(set(drawn)) < 20  # Paddle's ops take no lock, so even two of them may meet
