"""The pool of memory blocks."""

import ctypes
import itertools

import pytest

from sot_kernels.host import ALIGNMENT, pool_functions
from sot_kernels.runtime.memory_pool import CAPACITY, idle_bytes

acquire = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(pool_functions()["acquire"].address)
release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pool_functions()["release"].address)


@pytest.mark.parametrize("size", [0, 1, 100, 32768, 32769, 1 << 20, (1 << 20) + 1])
def test_blocks_are_aligned_and_apart(size):
    blocks = sorted(acquire(size) for _ in range(20))
    assert all(block % ALIGNMENT == 0 for block in blocks)
    assert all(later - earlier > size for earlier, later in itertools.pairwise(blocks))
    for block in blocks:
        ctypes.memset(block, 255, size)
        release(block)


def test_a_large_block_is_reused_for_a_similar_size():
    release(first := acquire(7_000_000))
    idle = idle_bytes()
    assert acquire(6_900_000) == first
    assert idle - idle_bytes() >= 7_000_000
    release(first)


def test_a_size_that_grows_leaves_no_trail_of_idle_blocks():
    before = idle_bytes()
    for megabytes in (*range(2, 25), *range(24, 12, -1)):
        release(acquire(megabytes << 20))
    assert idle_bytes() - before <= 24 << 20


def test_idle_memory_is_capped():
    for block in [acquire(megabytes << 20) for megabytes in (*range(10, 30), 200)]:
        release(block)
        assert 0 < idle_bytes() <= CAPACITY


def test_an_impossible_size_gives_null():
    assert (acquire(-1), acquire(1 << 55), acquire(1 << 62)) == (None, None, None)
