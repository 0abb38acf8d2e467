"""Misses: in several threads at once, when they never end, and what is said about them."""

import contextvars
import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sot_guards import (
    Argument,
    CachePolicy,
    Call,
    CustomCode,
    Equals,
    Is,
    Item,
    OpcodeExecutorCache,
    Translation,
    TypeIs,
    claim,
)

X = Argument(0, "x")


def untranslated(*args, **kwargs):
    return "untranslated"


def specialise(request):
    return Translation([Equals(X, request.args[0])], CustomCode(lambda: "translated", ()))


@pytest.fixture
def waiters(monkeypatch):
    """A semaphore that is released as each thread begins to wait, which it will do for as long as it takes."""
    arrived, wait = threading.Semaphore(0), claim.Claim.wait
    monkeypatch.setattr(claim, "MAX_WAIT_SECONDS", 60)
    monkeypatch.setattr(claim.Claim, "wait", lambda self: arrived.release() or wait(self))
    return arrived


def test_threads_that_miss_together_use_one_translation(waiters):
    def translate(request):
        assert all(waiters.acquire(timeout=60) for _ in range(7))
        return specialise(request)

    cache = OpcodeExecutorCache(translate)
    fast = cache.dispatcher(untranslated)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fast, [1] * 8)) == ["translated"] * 8
    assert (cache.translate_count, cache.hit_count, len(fast.table)) == (1, 7, 1)


def test_a_waiting_thread_translates_if_the_first_one_fails(waiters):
    def translate(request):
        if cache.translate_count == 1:
            assert waiters.acquire(timeout=60)
            raise KeyError
        return specialise(request)

    cache = OpcodeExecutorCache(translate)
    fast = cache.dispatcher(untranslated)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(fast, 1) for _ in range(2)]
    assert {type(call.exception()) for call in calls} == {KeyError, type(None)}
    assert len(fast.table) == 1


def test_a_miss_that_another_thread_has_since_translated_is_not_translated_again():
    others = []

    def let_another_thread_call():
        if others:
            others.pop().submit(fast, 2).result()

    cache = OpcodeExecutorCache(
        lambda request: Translation([Is(Call(let_another_thread_call), None), Equals(X, request.args[0])], None)
    )
    fast = cache.dispatcher(untranslated)
    fast(1)
    with ThreadPoolExecutor(1) as pool:
        others.append(pool)
        fast(2)
    assert (cache.translate_count, cache.hit_count) == (2, 1)


def test_a_translator_may_join_a_thread_that_calls_the_same_dispatcher(monkeypatch):
    monkeypatch.setattr(claim, "MAX_WAIT_SECONDS", 0.01)
    results = []

    def translate(request):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(fast, 1).result(timeout=60))
        return specialise(request)

    fast = OpcodeExecutorCache(translate).dispatcher(untranslated)
    assert [fast(1), *results] == ["translated", "untranslated"]


def test_a_translator_may_call_its_own_dispatcher():
    def translate(request):
        (n,) = request.args
        result = n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        return Translation([Equals(X, n)], CustomCode(lambda: result, ()))

    cache = OpcodeExecutorCache(translate)
    fibonacci = cache.dispatcher(untranslated)
    assert (fibonacci(10), cache.translate_count) == (55, 11)


def test_ctrl_c_in_a_waiting_thread_disturbs_no_other(monkeypatch):
    inside, release = threading.Event(), threading.Event()

    def translate(request):
        if threading.current_thread() is not threading.main_thread():
            inside.set()
            assert release.wait(30)
        return specialise(request)

    def interrupt(seconds):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(claim, "MAX_WAIT_SECONDS", 60)
    monkeypatch.setattr(claim, "time", SimpleNamespace(monotonic=time.monotonic, sleep=interrupt))
    fast = OpcodeExecutorCache(translate).dispatcher(untranslated)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(fast, 1)
        inside.wait(60)
        with pytest.raises(KeyboardInterrupt):
            fast(1)
        release.set()
    assert [first.result(), fast(1), fast(2)] == ["translated"] * 3


def impatient(translator, reports):
    return OpcodeExecutorCache(translator, policy=lambda: CachePolicy(patience=4), on_full=reports.append)


def test_translations_that_are_never_hit_become_rare():
    reports = []
    fast = impatient(specialise, reports).dispatcher(untranslated)
    assert [x for x in range(1, 200) if fast(x) == "translated"] == [1, 2, 3, 4, 9, 26, 91]
    assert [request.args for request in reports] == [(26,)]


def test_a_cycle_that_is_longer_than_the_patience_is_translated_in_the_end():
    reports = []
    fast = impatient(specialise, reports).dispatcher(untranslated)
    rounds = [[fast(x) for x in range(12)] for _ in range(4)]
    assert (rounds[-1], reports) == (["translated"] * 12, [])


def test_calls_that_hit_do_not_excuse_those_that_never_do():
    cache = impatient(specialise, [])
    fast = cache.dispatcher(untranslated)
    for x in range(1, 100):
        assert fast(0) == "translated"
        fast(x)
    assert cache.translate_count < 12


def test_a_full_table_tests_only_the_guards_that_fail():
    tested = []

    def translate(request):
        slow = Is(Call(lambda: tested.append(1)), None)
        return Translation([slow, TypeIs(X, list), Equals(Item(X, 0), request.args[0][0])], CustomCode(str, (X,)))

    cache = OpcodeExecutorCache(translate, policy=lambda: CachePolicy(size_limit=3), on_full=lambda request: None)
    fast = cache.dispatcher(untranslated)
    assert [fast([x]) for x in range(4)] == ["[0]", "[1]", "[2]", "untranslated"]
    tested.clear()
    assert (fast([4]), fast((1,)), fast(None), tested) == ("untranslated",) * 3 + ([],)
    assert (fast([1]), tested) == ("[1]", [1])


def test_each_kind_of_miss_has_its_cause():
    causes, settings = [], contextvars.ContextVar("settings")
    settings.set(SimpleNamespace(level=0, name="a"))

    def translate(request):
        causes.append(request.cause())
        return Translation([TypeIs(X, type(request.args[0]))], None)

    cache, options = OpcodeExecutorCache(translate, context=settings), SimpleNamespace(whole=False)
    fast = cache.dispatcher(untranslated, options=options)
    fast(1), fast(""), fast(1, scale=2)
    fast(type("Brief", (), {})(), 2, 3)
    gc.collect()
    fast(1, 2, 3)
    cache.dispatcher(untranslated, options=SimpleNamespace(whole=True))(1)
    settings.set(SimpleNamespace(level=1, name="a"))
    fast(1)
    assert causes == [
        "no earlier translation was kept",
        "a guard failed: type(x) is int (expected int, found str)",
        "the arguments are passed differently (expected 1 positional, found 1 positional and scale=)",
        "the arguments are passed differently (expected 1 positional and scale=, found 3 positional)",
        "an entry was dropped when the object that had been x died",
        "the options differ (whole was False, is True)",
        "the settings differ (level was 0, is 1)",
    ]
