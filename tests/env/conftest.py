import os

import pytest

import sot_env


@pytest.fixture(autouse=True)
def _clean_environment(tmp_path):
    """Each test starts in an empty folder with nothing set, and leaves the process's settings as it found them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", {"HOME": str(tmp_path / "home")})
        patch.chdir(tmp_path)
        sot_env.reload()
        yield
    sot_env.reload()
