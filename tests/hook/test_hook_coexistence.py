"""The hook beside threads, forks, other hooks, profilers and debuggers."""

import cProfile
import ctypes
import io
import os
import pdb
import pstats
import shlex
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from sot_hook import current, intercept

NO_HOOK, THEIRS, OURS = range(3)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    library = tmp_path_factory.mktemp("other_hook") / "other_hook.so"
    link = shlex.split(sysconfig.get_config_var("LDSHARED"))
    source = Path(__file__).with_name("other_hook.c")
    subprocess.run([*link, "-fPIC", "-I", sysconfig.get_path("include"), source, "-o", library], check=True)
    return ctypes.PyDLL(str(library))


def identity(x):
    return x


def replaced():
    return "original"


def replacement():
    return "replacement"


def replace(function, args, kwargs):
    return replacement if function is replaced else None


@contextmanager
def another_thread_intercepting():
    entered, done = threading.Event(), threading.Event()

    def hold():
        with intercept(replace):
            entered.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_each_thread_has_its_own_callback():
    barrier = threading.Barrier(8, timeout=60)

    def work(number):
        with intercept(lambda function, args, kwargs: (lambda: number) if function is replaced else None):
            barrier.wait()
            return {replaced() for _ in range(5000)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{number} for number in range(8)]


def test_the_hook_stays_until_its_last_user_leaves(other):
    with another_thread_intercepting():
        with intercept(replace):
            assert replaced() == "replacement"
        assert (other.on_top(), current(), replaced()) == (OURS, None, "original")
    assert other.on_top() == NO_HOOK


def test_an_earlier_hook_gets_the_frames_and_is_put_back(other):
    other.install()
    try:
        with intercept(lambda *call: None):
            before = other.frames_seen()
            identity(1)
            assert (other.frames_seen() - before, other.on_top()) == (2, OURS)  # the callback's frame, and the call's
        assert other.on_top() == THEIRS
    finally:
        other.uninstall()


def test_a_later_hook_is_left_in_place_and_no_cycle_forms(other):
    with intercept(replace):
        other.install()
    try:
        assert (replaced(), other.on_top()) == ("original", THEIRS)
        with intercept(replace):
            assert (replaced(), other.on_top()) == ("replacement", THEIRS)
    finally:
        other.uninstall()
    identity(1)
    assert other.on_top() == NO_HOOK


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_keeps_its_own_callback_and_forgets_other_threads(other):
    with another_thread_intercepting():
        with intercept(replace):
            child = os.fork()
            inside = replaced()
        if child == 0:
            os._exit((inside, replaced(), other.on_top()) != ("replacement", "original", NO_HOOK))
    assert os.waitpid(child, 0)[1] == 0


def test_cprofile_sees_the_frames_that_run():
    with cProfile.Profile() as profile, intercept(replace):
        identity(replaced())
        identity(replaced())
    calls = {name: counts[0] for (_, _, name), counts in pstats.Stats(profile).stats.items()}
    assert (calls["identity"], calls["replacement"], calls.get("replaced")) == (2, 2, None)


def test_a_tracer_sees_balanced_events_and_is_not_itself_offered(recorder):
    events, before = [], sys.gettrace()

    def tracer(frame, event, arg):
        if frame.f_code in (identity.__code__, replaced.__code__, replacement.__code__):
            events.append(f"{event} {frame.f_code.co_name}")
        return tracer

    sys.settrace(tracer)
    try:
        with intercept(lambda *call: recorder(*call) or replace(*call)):
            identity(replaced())
    finally:
        sys.settrace(before)
    assert events == [f"{event} {name}" for name in ("replacement", "identity") for event in ("call", "line", "return")]
    assert recorder.saw(tracer) == []


def test_coverage_measures_the_frames_that_run():
    coverage = pytest.importorskip("coverage")
    measurement = coverage.Coverage(data_file=None, config_file=False, include=[__file__])
    with measurement.collect(), intercept(replace):
        identity(replaced())
    lines = measurement.get_data().lines(__file__)
    assert [f.__code__.co_firstlineno + 1 in lines for f in (identity, replacement, replaced)] == [True, True, False]


def test_pdb_stops_in_an_intercepted_function():
    output, before = io.StringIO(), sys.gettrace()
    debugger = pdb.Pdb(stdin=io.StringIO("p x + 1\ncontinue\n"), stdout=output, nosigint=True, readrc=False)

    def debugged(x):
        debugger.set_trace()
        return x

    try:
        with intercept(replace):
            result = debugged(41)
    finally:
        sys.settrace(before)
    assert result == 41
    assert "(Pdb) 42" in output.getvalue()
