import os
import tempfile
from importlib.metadata import version

import pytest
from hypothesis import HealthCheck, settings

# No test, and no process that one starts, touches the user's own cache. The folder is deleted at exit.
_KERNELS = tempfile.TemporaryDirectory(prefix="sot-kernels-")
os.environ["SOT_CACHE_DIR"] = _KERNELS.name

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "default", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("default")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs_paddle_3_3"):
        if version("paddlepaddle").startswith("3.2."):
            pytest.skip(f"Paddle 3.2 {marker.args[0]}")
