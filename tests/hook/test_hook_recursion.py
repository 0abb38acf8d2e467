"""Recursion goes as deep as without the hook, and never crashes. Each case has a process of its own."""

import platform
import subprocess
import sys

import pytest

PRELUDE = """
import sys, threading, types
from sot_hook import intercept, suspended

def plain(depth):
    return depth and plain(depth - 1) + 1

def endless():
    endless()

def nested(depth):
    yield from nested(depth - 1) if depth else [0]

def decline(function, args, kwargs):
    return None

def outcome(function, *args, callback=decline):
    try:
        with intercept(callback):
            return function(*args)
    except RecursionError as error:
        errors.append(error)  # CPython 3.13.0 overflows a small stack when it frees a long traceback, hook or no hook
        return "refused"

def in_thread(kilobytes, function):
    threading.stack_size(kilobytes * 1024)
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()

errors = []
sys.setrecursionlimit(60_000)
"""

needs_segments = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="stack segments need glibc")
SMALLEST_STACK = 128 if platform.machine() == "aarch64" else 64


def printed(script):
    result = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout.split()


@needs_segments
def test_depth_is_that_of_the_plain_interpreter():
    script = """
def deepest(depth=0):
    try:
        return deepest(depth + 1)
    except RecursionError:
        return depth

print(outcome(deepest, callback=None), outcome(deepest))
"""
    without, under = map(int, printed(script))
    assert without == under > 59_000


@needs_segments
def test_a_small_stack_does_not_limit_depth_with_or_without_a_callback():
    script = f"""
in_thread({SMALLEST_STACK}, lambda: print(outcome(plain, 50_000), outcome(endless)))
with intercept(decline):
    in_thread({SMALLEST_STACK}, lambda: print(plain(50_000)))
"""
    assert printed(script) == ["50000", "refused", "50000"]


@needs_segments
def test_every_frame_is_offered_and_can_be_replaced_at_any_depth():
    script = """
def leaf():
    return 0

def descend(depth):
    return depth and leaf() + descend(depth - 1)

print(outcome(descend, 50_000, callback=lambda function, args, kwargs: (lambda: 1) if function is leaf else None))
"""
    assert printed(script) == ["50000"]


def test_endless_recursion_through_replacements_is_refused():
    script = """
def again():
    with intercept(suspended()):
        endless()

in_thread(256, lambda: print(outcome(endless, callback=lambda *call: again)))
"""
    assert printed(script) == ["refused"]


def test_without_segments_a_full_stack_is_refused_and_the_thread_goes_on():
    script = """
sys.modules["greenlet"] = types.ModuleType("greenlet")
def work():
    print(outcome(plain, 50_000), outcome(next, nested(50_000)), outcome(plain, 20))
in_thread(256, work)
"""
    assert printed(script) == ["refused", "refused", "20"]
