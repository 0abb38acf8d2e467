"""The pool of memory blocks."""

import ctypes
import itertools

import pytest

from sot_kernels.host import ALIGNMENT, pool_functions
from sot_kernels.runtime import memory_pool
from sot_kernels.runtime.memory_pool import CAPACITY, idle_bytes


def entry_points(functions):
    kinds = {"acquire": (ctypes.c_void_p, ctypes.c_int64), "release": (None, ctypes.c_void_p)}
    return [ctypes.CFUNCTYPE(*kind)(functions[name].address) for name, kind in kinds.items()]


acquire, release = entry_points(pool_functions())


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


@pytest.fixture
def fresh_pool(monkeypatch):
    """One that has had no peak yet."""
    monkeypatch.setattr(memory_pool, "_state", type(memory_pool._state)())
    return entry_points(pool_functions.__wrapped__())


def test_a_size_that_grows_leaves_no_trail_of_idle_blocks(fresh_pool):
    acquire, release = fresh_pool
    for megabytes in [*range(1, 17)] * 20:
        release(acquire(megabytes << 20))
        assert idle_bytes() <= (16 + 4 + 16) << 20


def test_a_result_that_is_kept_does_not_take_a_larger_block(fresh_pool):
    acquire, release = fresh_pool
    kept, arenas = [], set()
    for _ in range(50):
        kept.append(acquire(1 << 20))
        arenas.add(arena := acquire(1900 << 10))
        release(arena)
    assert len(arenas) == 1 and arenas.isdisjoint(kept)
    for block in kept:
        release(block)


def test_idle_memory_is_capped():
    for block in [acquire(megabytes << 20) for megabytes in (*range(10, 30), 200)]:
        release(block)
        assert 0 < idle_bytes() <= CAPACITY


def test_an_impossible_size_gives_null():
    assert (acquire(-1), acquire(1 << 55), acquire(1 << 62)) == (None, None, None)
