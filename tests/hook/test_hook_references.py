"""The hook leaks nothing, and keeps nothing alive."""

import contextlib
import gc
import sys
import threading
import tracemalloc
import weakref

import pytest

from sot_hook import intercept, skip


class Thing:
    def __call__(self, *_):
        return None


def fail(*args, **kwargs):
    raise KeyError


ANSWERS = {
    "declined": lambda: None,
    "replaced": lambda: lambda first, *args, **kwargs: first,
    "replacement raises": lambda: fail,
    "callback raises": fail,
    "bad answer": object,
}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_counts_and_memory_are_level_after_many_calls(answer):
    thing = Thing()

    def function(a, *rest, b, **more):
        return (lambda: a, thing)

    def callback(called, args, kwargs):
        return answer() if called is function else None

    def measure_after_calls():
        for _ in range(2000):
            with contextlib.suppress(KeyError, TypeError), intercept(callback):
                function(thing, thing, b=thing, c=thing)
        gc.collect()
        watched = (thing, function, function.__code__, function.__closure__[0], callback)
        return [sys.getrefcount(each) for each in watched], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, memory), (later_counts, later_memory) = measure_after_calls(), measure_after_calls()
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert later_memory - memory < 2000 * 8


def test_a_declined_frame_runs_with_no_extra_references_to_its_arguments():
    def counts(a, *, b):
        return sys.getrefcount(a), sys.getrefcount(b)

    with intercept(Thing()):
        offered = counts(Thing(), b=Thing())
        skip(counts.__code__)
        skipped = counts(Thing(), b=Thing())
    assert offered == skipped


def test_a_callback_in_a_cycle_with_its_block_is_collected():
    callback = Thing()
    callback.block = intercept(callback)
    with callback.block:
        reference = weakref.ref(callback)
    del callback
    gc.collect()
    assert reference() is None


def test_a_callback_may_leave_its_own_block():
    def callback(function, args, kwargs):
        blocks.pop().__exit__(None, None, None)
        return lambda: "replaced"

    def function():
        return "original"

    blocks = [intercept(callback)]
    del callback
    blocks[0].__enter__()
    assert [function(), function()] == ["replaced", "original"]


def test_a_thread_that_ends_inside_a_block_releases_its_callback():
    callback = Thing()
    reference = weakref.ref(callback)
    thread = threading.Thread(target=intercept(callback).__enter__)
    del callback
    thread.start()
    thread.join()
    assert reference() is None


def test_skipping_does_not_keep_code_alive():
    code = compile("1", "<skipped>", "eval")
    reference = weakref.ref(code)
    skip(code)
    del code
    assert reference() is None
