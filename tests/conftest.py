import gc
import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# No test, and no process that one starts, touches the user's own cache. Workers share the folder of the process that
# started them, and .ci/run names one for all of its sessions.
_KERNELS = tempfile.TemporaryDirectory(prefix="sot-kernels-")
os.environ["SOT_CACHE_DIR"] = os.environ.setdefault("TEST_KERNEL_CACHE", _KERNELS.name)

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "default", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("default")

# A shell's background job starts with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # so that collections need not walk all of Paddle and of pytest


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs_paddle_3_3"):
        from sot_executor.paddle_abi.version import PADDLE_3_2  # the other packages' tests run without Paddle

        if PADDLE_3_2:
            pytest.skip(f"Paddle 3.2 {marker.args[0]}")


@pytest.fixture
def own_cache(tmp_path):
    """For a test that patches the compiler, or looks into the cache."""
    import sot_env

    with sot_env.override(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"
