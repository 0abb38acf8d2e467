import copy
import pickle

import pytest

import sot


@pytest.fixture(autouse=True)
def empty_caches():
    sot.reset()


def through_pickle(layer):
    return pickle.loads(pickle.dumps(layer))


@pytest.fixture(
    params=[
        copy.deepcopy,
        pytest.param(through_pickle, marks=pytest.mark.needs_paddle_3_3("cannot pickle a parameter")),
    ]
)
def duplicate(request):
    """Each way to copy a layer."""
    return request.param
