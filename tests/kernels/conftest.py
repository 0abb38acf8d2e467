import ctypes
import mmap
from contextlib import contextmanager

import numpy as np
import pytest

from sot_kernels import OwnTeam, Target
from sot_kernels.schedule import costs

HOST = Target.host()
TARGETS = [HOST]
if "+avx2" in HOST.features and "+fma" in HOST.features:
    TARGETS += [Target(HOST.triple, "haswell", "+avx2,+fma"), Target(HOST.triple, "x86-64-v2", "")]


@pytest.fixture(scope="session", params=TARGETS, ids=lambda target: f"{8 * target.vector_bytes}-bit")
def target(request):
    """Each vector width that this processor can run."""
    return request.param


def _fenced(array, at_end):
    """A copy with an unreadable page just after it, or just before it."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (0, pages + 1):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    offset = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = np.frombuffer(memory, array.dtype, array.size, offset).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture(scope="session")
def fenced():
    return _fenced


@contextmanager
def _general_kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "STEPS_WORTH_SHARING", 0)
        patch.setattr(costs, "WORK_WORTH_SHARING", 0)
        yield


@pytest.fixture(scope="session")
def general_kernels():
    """In its block, even the smallest programs get the kernels that serve several sizes."""
    return _general_kernels


@pytest.fixture(scope="module")
def team():
    """Three threads, which share even the smallest steps. The executor's tests have Paddle's pool instead."""
    with pytest.MonkeyPatch.context() as patch:
        for name, least in {"WORK_WORTH_DIVIDING": 0, "WORK_WORTH_WAKING": 0, "WORK_WORTH_A_PART": 1}.items():
            patch.setattr(costs, name, least)
        yield OwnTeam(3)
