"""Which frames are offered, with what arguments, and what the callback's answer does."""

import asyncio
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sot_hook import current, intercept, skip, suspended


def double(x):
    return 2 * x


def replacing(target, replacement):
    return intercept(lambda function, args, kwargs: replacement if function is target else None)


def test_a_call_is_offered_only_inside_the_block(recorder):
    double(1)
    with intercept(recorder):
        result = double(2)
    double(3)
    assert (result, recorder.saw(double)) == (4, [(2,)])


def test_bound_arguments_are_turned_back_into_a_call(recorder):
    def function(a, /, b, c=3, *rest, d, e=5, **more):
        return lambda: (a, d)  # parameters that become cells

    with intercept(recorder):
        function(1, b=2, d=4, a="keyword")
        function(1, 2, 3, 4, d=5)
    assert [call[1:] for call in recorder.calls if call[0] is function] == [
        ((1, 2, 3), {"d": 4, "e": 5, "a": "keyword"}),
        ((1, 2, 3, 4), {"d": 5, "e": 5}),
    ]


@given(st.integers(0, 3), st.booleans(), st.integers(0, 3), st.booleans())
def test_replacing_a_function_by_itself_changes_nothing(positional, star, keyword_only, double_star):
    parameters = [f"p{i}" for i in range(positional)]
    parameters += ["*rest"] if star else ["*"] if keyword_only else []
    parameters += [f"k{i}" for i in range(keyword_only)] + ["**more"] * double_star
    function = eval(f"lambda {', '.join(parameters)}: locals()")
    args = range(positional + 2 * star)
    kwargs = {f"k{i}": -i for i in range(keyword_only + 2 * double_star)}
    with replacing(function, lambda *args, **kwargs: ("replaced", function(*args, **kwargs))):
        result = function(*args, **kwargs)
    assert result == ("replaced", function(*args, **kwargs))


def test_generators_and_coroutines_are_offered_when_called_and_never_when_resumed(recorder):
    def generator():
        try:
            yield 1
        except KeyError:
            yield 2

    async def coroutine():
        await asyncio.sleep(0)
        return 3

    with intercept(recorder):
        running = generator()
        results = [next(running), running.throw(KeyError), asyncio.run(coroutine())]
    assert (results, recorder.saw(generator), recorder.saw(coroutine)) == ([1, 2, 3], [()], [()])


def test_a_generator_function_can_be_replaced():
    def generator():
        yield 1

    with replacing(generator, lambda: [2]):
        assert generator() == [2]


def test_module_and_class_bodies_are_not_offered_but_their_calls_are(recorder):
    with intercept(recorder):
        exec("class Body:\n    value = double(1)", {"double": double})
    assert {"<module>", "Body"}.isdisjoint(function.__name__ for function, _, _ in recorder.calls)
    assert recorder.saw(double) == [(1,)]


def test_calls_in_code_that_the_interpreter_has_specialised_are_offered(recorder):
    class Thing:
        def method(self):
            return double(1)

        @property
        def attribute(self):
            return 1

    def loop(thing):
        for _ in range(200):
            thing.method() + thing.attribute

    loop(Thing())
    with intercept(recorder):
        loop(Thing())
    assert [len(recorder.saw(function)) for function in (double, Thing.method, Thing.attribute.fget)] == [200] * 3


def test_a_replacement_raises_in_place_of_the_frame():
    def failing(x):
        raise KeyError(x)

    with replacing(double, failing), pytest.raises(KeyError, match="7") as caught:
        double(7)
    assert [entry.name for entry in traceback.extract_tb(caught.tb)][1:] == ["failing"]
    assert caught.value.__context__ is None


@pytest.mark.parametrize(("answer", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: 1, TypeError)])
def test_a_faulty_callback_fails_the_call_and_stays_in_force(answer, error):
    def callback(function, args, kwargs):
        return answer() if function is double else None

    with intercept(callback):
        with pytest.raises(error):
            double(1)
        assert current() is callback


def test_interception_is_off_in_callbacks_and_replacements_until_turned_on_again(recorder):
    states = []

    def target():
        raise AssertionError

    def replacement():
        states.append((current(), suspended()))
        double(1)
        with intercept(suspended()):
            return double(2)

    def callback(function, args, kwargs):
        recorder(function, args, kwargs)
        if function is target:
            states.append((current(), suspended()))
            double(3)
            return replacement
        return None

    with intercept(callback):
        assert (target(), suspended()) == (4, None)
    assert states == [(None, callback)] * 2
    assert (recorder.saw(double), recorder.saw(replacement)) == ([(2,)], [])


def test_blocks_nest_and_none_suspends(recorder):
    block = intercept(recorder)
    with block:
        with replacing(double, str):
            assert double(1) == "1"
        with intercept(None):
            assert (double(2), current()) == (4, None)
            with block:
                double(3)
        double(4)
    assert recorder.saw(double) == [(3,), (4,)]


def test_blocks_may_be_left_out_of_order(recorder):
    def holder():
        with intercept(None):
            yield

    held = holder()
    next(held)
    with intercept(recorder):
        held.close()
        assert current() is recorder


def test_skipped_code_is_not_offered_but_what_it_calls_is(recorder):
    source = "lambda x: double(x)"
    skipped, twin = eval(source), eval(source)
    skip(skipped.__code__)
    with intercept(recorder):
        skipped(1)
        twin(2)
    assert (recorder.saw(skipped), recorder.saw(twin), recorder.saw(double)) == ([], [(2,)], [(1,), (2,)])


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="callable or None, not int"):
        intercept(1)
    with pytest.raises(TypeError, match=r"function\.__code__"):
        skip(double)
    with pytest.raises(RuntimeError, match="not entered"):
        intercept(None).__exit__(None, None, None)
