"""Long programs run on Paddle's threads, with the same bits however many there are."""

import ctypes
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot
from sot_executor.backends.native.threads import paddle_team

pytestmark = pytest.mark.skipif(paddle_team() is None, reason="this build of Paddle has no OpenMP pool")


@pytest.fixture(autouse=True)
def restore_thread_count():
    yield
    paddle.base.core.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))


def network(x, filters, depthwise, weight, ids):
    x = F.max_pool2d(F.relu(F.conv2d(x, filters, padding=1)), 2)
    x = (x + F.conv2d(x, depthwise, padding=1, groups=70)).flatten(2).transpose([0, 2, 1])
    return F.softmax(F.layer_norm(x, [70]) @ weight), (x.sin() * 3).sum(0), F.embedding(ids, weight)


def arguments(last_id=69):
    numbers = np.random.default_rng(0)
    shapes = [(2, 5, 44, 38), (70, 5, 3, 3), (70, 1, 3, 3), (70, 130)]
    return [*(paddle.to_tensor(numbers.standard_normal(s, "float32")) for s in shapes), paddle.to_tensor([3, last_id])]


def test_bits_do_not_depend_on_the_threads_that_compute_or_call():
    fast, given = sot.symbolic_translate(network), arguments()
    eager = fast(*given)

    def run(threads):
        paddle.base.core.set_num_threads(threads)
        return [x.numpy() for x in fast(*given)]

    alone = run(1)
    for got, want in zip(alone, eager):
        np.testing.assert_allclose(got, want.numpy(), atol=1e-3)
    before = sot.stats().native_runs
    with ThreadPoolExecutor(8) as callers:
        for results in callers.map(run, [1, 2, 3, 2] * 4):
            assert all(np.array_equal(got, want) for got, want in zip(results, alone))
    assert sot.stats().native_runs == before + 16


def test_a_failed_check_stops_every_thread():
    paddle.base.core.set_num_threads(3)
    fast = sot.symbolic_translate(network)
    expected = [fast(*arguments())[0].numpy() for _ in range(2)][-1]
    with pytest.raises(ValueError, match="embedding"):
        fast(*arguments(last_id=70))
    assert np.array_equal(fast(*arguments())[0].numpy(), expected)


def test_paddles_own_ops_keep_their_spin_time():
    library = ctypes.CDLL("libiomp5.so")
    paddle.base.core.set_num_threads(2)
    fast, before = sot.symbolic_translate(network), library.kmp_get_blocktime()
    for _ in range(2):
        fast(*arguments())
    assert library.kmp_get_blocktime() == before


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own():
    fast, given = sot.symbolic_translate(network), arguments()
    fast(*given)
    paddle.base.core.set_num_threads(2)
    expected = fast(*given)[0].numpy()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            paddle.base.core.set_num_threads(2)
            status = int(
                not np.array_equal(fast(*given)[0].numpy(), expected) or len([*Path("/proc/self/task").iterdir()]) < 2
            )
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(fast(*given)[0].numpy(), expected)
