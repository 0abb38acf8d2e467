"""Objects die, and exceptions are chained, as they would be without the translator."""

import weakref

import paddle
import pytest

import sot
from sot import psdb


class Plain:
    pass


def results_of(function, *args):
    translated = sot.symbolic_translate(function)
    results = [translated(*args), translated(*args)]
    assert sot.stats().internal_errors == 0
    return results


def test_a_finaliser_runs_where_the_object_is_dropped():
    def function():
        log = []
        mortal = Mortal(log)
        log.append("before")
        del mortal
        log.append("after")
        return log

    assert results_of(function) == [["before", "died", "after"]] * 2


def test_a_generator_that_crossed_a_break_is_closed_where_its_loop_is_left():
    def without_gradients():
        with paddle.no_grad():
            yield 1
            yield 2

    def function(x):
        for _ in without_gradients():
            if x.sum() > 0:
                break
        return (x * 2).stop_gradient

    assert results_of(function, paddle.to_tensor([1.0], stop_gradient=False)) == [False, False]


@pytest.mark.parametrize("interrupt", [psdb.breakgraph, psdb.fallback])
def test_a_weak_reference_dies_with_an_object_that_crossed_a_break(interrupt):
    def function():
        plain = Plain()
        reference = weakref.ref(plain)
        interrupt()
        del plain
        return reference()

    assert results_of(function) == [None, None]


def test_an_error_after_a_handler_with_a_break_has_no_context():
    def function():
        try:
            raise KeyError
        except KeyError:
            psdb.breakgraph()
        try:
            [].pop()
        except IndexError as error:
            return error.__context__

    assert results_of(function) == [None, None]


def test_a_failing_op_has_the_handled_exception_as_its_context():
    def function(x):
        try:
            try:
                raise KeyError
            except KeyError:
                return x[5]
        except IndexError as error:
            return type(error.__context__)

    assert results_of(function, paddle.ones([2])) == [KeyError, KeyError]


def test_raising_an_earlier_exception_again_leaves_no_cycle():
    def function():
        try:
            try:
                raise KeyError
            except KeyError as first:
                try:
                    raise OSError
                except OSError:
                    raise first
        except KeyError as error:
            return type(error.__context__), error.__context__.__context__

    assert results_of(function) == [(OSError, None)] * 2


class Mortal:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("died")


def in_an_attribute(mortal):
    holder = Plain()
    holder.mortal = mortal
    return holder


@pytest.mark.parametrize(
    ("hold", "let_go"),
    [
        (lambda mortal: {"key": (mortal,)}, None),
        (lambda mortal: [mortal], list.clear),
        (lambda mortal: [mortal], lambda holder: holder.pop() and None),
        (in_an_attribute, None),
        (in_an_attribute, lambda holder: setattr(holder, "mortal", None)),
    ],
)
def test_an_object_that_crossed_a_break_inside_another_dies_when_that_lets_go(hold, let_go):
    def function():
        log = []
        holder = hold(Mortal(log))
        psdb.breakgraph()
        before = len(log)
        if let_go:
            let_go(holder)
        else:
            del holder
        return before, len(log)

    assert results_of(function) == [(0, 1)] * 2


def test_any_callable_is_called_back_where_the_object_is_dropped():
    def function():
        plain, log = Plain(), []
        reference = weakref.ref(plain, log.append)
        del plain
        return log == [reference]

    assert results_of(function) == [True, True]


def test_an_exception_lets_go_of_its_arguments_when_its_handler_ends():
    def function():
        plain = Plain()
        reference = weakref.ref(plain)
        try:
            raise KeyError(plain)
        except KeyError:
            del plain
        return reference()

    assert results_of(function) == [None, None]


@pytest.mark.parametrize(
    ("hold", "let_go"),
    [
        (in_an_attribute, lambda holder: holder.mortal and setattr(holder, "mortal", None)),
        (lambda mortal: [in_an_attribute(mortal)], list.clear),
    ],
)
def test_an_object_from_outside_dies_when_the_call_lets_go(hold, let_go):
    @sot.symbolic_translate(fullgraph=True)
    def function(holder, log):
        let_go(holder)
        return len(log)

    assert [function(hold(Mortal(log)), log) for log in ([], [], [])] == [1, 1, 1]
