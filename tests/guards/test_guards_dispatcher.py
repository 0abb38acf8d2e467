import copy
import functools
import inspect
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from sot_guards import (
    DECLINED,
    Argument,
    CachePolicy,
    Call,
    CustomCode,
    Equals,
    IsNot,
    OpcodeExecutorCache,
    TailCall,
    Translation,
)

X = Argument(0, "x")


def by_options(request):
    """A fake translator: the dispatcher's options are the code, which takes all the arguments."""
    inputs = tuple(map(Argument, range(len(request.args))))
    return Translation([], request.options and CustomCode(request.options, inputs))


def dispatcher(target, code=None):
    cache = OpcodeExecutorCache(by_options)
    return cache.dispatcher(target, cache.new_table("test"), code)


def wrapped(function):
    return functools.update_wrapper(dispatcher(function), function)


def unreachable(*args):
    pytest.fail("the target ran")


@wrapped
def scale(x: int, factor=2) -> int:
    """Multiply."""
    return x * factor


class Account:
    balance = 10

    @wrapped
    def plus(self, amount):
        return self.balance + amount


def test_it_passes_for_the_function():
    assert (scale.__name__, scale.__doc__, scale.__module__) == ("scale", "Multiply.", __name__)
    assert str(inspect.signature(scale)) == "(x: int, factor=2) -> int"
    assert scale.target is scale.__wrapped__
    assert weakref.ref(scale)() is scale


def test_it_binds_as_a_method():
    account = Account()
    bound = account.plus
    assert [account.plus(1), bound(amount=2), Account.plus(account, 3)] == [11, 12, 13]
    assert str(inspect.signature(bound)) == "(amount)"


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_it_is_copied_and_pickled_by_name(clone):
    assert clone(scale) is scale
    assert clone(Account.plus) is Account.plus
    assert clone(Account().plus)(1) == 11


def test_without_a_name_it_cannot_be_pickled():
    with pytest.raises(TypeError, match="no __qualname__"):
        pickle.dumps(dispatcher(len))


@pytest.mark.parametrize("target", [abs, functools.partial(max, 3), (6).__add__, dispatcher(abs)])
def test_any_callable_is_a_target(target):
    fast = dispatcher(target)
    assert [fast(-3), fast(-3)] == [3, 3]


def test_many_inputs():
    for count in range(30):
        fast = dispatcher(unreachable, lambda *values: values)
        assert fast(*range(count)) == fast(*range(count)) == tuple(range(count))


def test_declined_calls_the_target_with_the_same_arguments():
    fast = dispatcher(lambda *args, **kwargs: (args, kwargs), lambda a, b: DECLINED)
    assert [fast(1, b=2), fast(1, b=2)] == [((1,), {"b": 2})] * 2


@pytest.mark.parametrize("how", ["translated", "left alone", "declined"])
def test_tail_calls_grow_no_stack_and_keep_no_arguments(how):
    class Token:
        pass

    depths, tokens = set(), weakref.WeakSet()

    def step(remaining, token):
        tokens.add(token)
        depths.add((len(tokens), sys._getframe(1).f_code.co_name))
        return TailCall(loop, (remaining - 1, Token())) if remaining else "done"

    loop = dispatcher(step, {"translated": step, "left alone": None, "declined": lambda *args: DECLINED}[how])
    start = dispatcher(unreachable, lambda: TailCall(loop, (5000, Token())))
    assert start() == "done"
    assert depths == {(1, sys._getframe().f_code.co_name)}


def test_finish_may_return_a_tail_call():
    cache = OpcodeExecutorCache(lambda request: Translation([], None, lambda: TailCall(scale, (4,))))
    assert cache.dispatcher(unreachable)() == 8


def test_what_the_first_target_returns_is_only_a_value():
    for value in TailCall(scale, (4,)), DECLINED:
        assert dispatcher(lambda x: x)(value) is value


@pytest.mark.parametrize("args", [(len, ()), (scale, [1]), (scale,)])
def test_a_tail_call_checks_its_arguments(args):
    with pytest.raises(TypeError, match="a Dispatcher and a tuple"):
        TailCall(*args)


def test_recursion_goes_as_deep_as_without_a_dispatcher():
    @wrapped
    def depth(n):
        return depth(n - 1) + 1 if n else 0

    assert depth(850) == 850


def test_runaway_recursion_raises(run_script):
    printed = run_script("""
        import sys, threading
        from sot_guards import OpcodeExecutorCache, Translation

        cache = OpcodeExecutorCache(lambda request: Translation([], None))
        forever = cache.dispatcher(lambda: forever())
        nested = len
        for _ in range(100_000):
            nested = cache.dispatcher(nested, forever.table)

        def attempt():
            for function in forever, nested:
                try:
                    function()
                except RecursionError:
                    print("raised")

        attempt()
        sys.setrecursionlimit(10**7)
        attempt()
        threading.stack_size(256 * 1024)
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
        del nested
    """)
    assert printed == ["raised"] * 6


def test_threads_may_edit_the_table_in_the_middle_of_a_check():
    def translate(request):
        (x,) = request.args
        switch_threads = Call(threading.Event().wait, (Call(lambda: 1e-6),))
        return Translation([IsNot(switch_threads, None), Equals(X, x)], CustomCode(lambda: -x, ()))

    cache = OpcodeExecutorCache(translate, policy=lambda: CachePolicy(size_limit=4), on_full=lambda request: None)
    fast = cache.dispatcher(lambda x: -x)

    def work(seed):
        for i in range(150):
            assert fast((i * seed) % 6) == -((i * seed) % 6)
            assert len(fast.table) <= 4
            if i % 50 == seed:
                cache.clear()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_fork_while_another_thread_translates(run_script):
    printed = run_script("""
        import os, threading, warnings
        from sot_guards import Argument, Equals, OpcodeExecutorCache, Translation

        warnings.simplefilter("ignore", DeprecationWarning)
        inside, release = threading.Event(), threading.Event()

        def translate(request):
            if request.args == (2,):
                inside.set()
                release.wait()
            return Translation([Equals(Argument(0), request.args[0])], None)

        cache = OpcodeExecutorCache(translate)
        fast = cache.dispatcher(lambda x: -x)
        fast(1)
        threading.Thread(target=fast, args=(2,)).start()
        inside.wait()
        if os.fork() == 0:
            print(fast(1), fast(3), fast(3), cache.hit_count, flush=True)
            os._exit(0)
        release.set()
        os.wait()
    """)
    assert printed == ["-1", "-3", "-3", "2"]
