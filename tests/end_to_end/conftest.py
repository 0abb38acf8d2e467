import pytest

import sot


@pytest.fixture(autouse=True)
def empty_caches():
    sot.reset()
