"""Built-in iterators and generators are the real thing to whoever gets to see them."""

import inspect
import itertools
import operator
import pickle
import sys
import traceback

import paddle
import pytest

import sot
from sot import psdb


class Indexed:
    def __getitem__(self, position):
        return "abcd"[position]


MAKERS = {
    enumerate: lambda: enumerate("abcd", 3),
    zip: lambda: zip("abcd", range(9)),
    map: lambda: map(max, [1, 5, 3, 7], [4, 4, 4, 4]),
    filter: lambda: filter(None, [1, 0, 2, 3, 4]),
    reversed: lambda: reversed("abcd"),
    type(iter(Indexed())): lambda: iter(Indexed()),
    itertools.accumulate: lambda: itertools.accumulate([1, 2, 3], initial=5),
    itertools.chain: lambda: itertools.chain("ab", "", "cd"),
    itertools.combinations: lambda: itertools.combinations("abcd", 2),
    itertools.count: lambda: itertools.count(2, 3),
    itertools.cycle: lambda: itertools.cycle("abc"),
    itertools.islice: lambda: itertools.islice(range(20), 1, 9, 2),
    itertools.pairwise: lambda: itertools.pairwise("abcde"),
    itertools.permutations: lambda: itertools.permutations("abc"),
    itertools.product: lambda: itertools.product("ab", repeat=2),
    itertools.repeat: lambda: itertools.repeat("a", 4),
    itertools.starmap: lambda: itertools.starmap(pow, [(2, 1), (2, 2), (2, 3)]),
    itertools.zip_longest: lambda: itertools.zip_longest("a", "bcde", fillvalue=0),
}


def advanced(make, steps):
    iterator = make()
    for _ in range(steps):
        next(iterator, None)
    return iterator


@pytest.mark.parametrize("steps", [0, 2, 5])
@pytest.mark.parametrize("cls", MAKERS, ids=lambda cls: cls.__name__)
def test_an_iterator_that_is_returned_goes_on_from_where_it_was(cls, steps):
    translated = sot.symbolic_translate(advanced, fullgraph=True)
    for _ in range(2):
        found, expected = translated(MAKERS[cls], steps), advanced(MAKERS[cls], steps)
        assert type(found) is cls
        assert operator.length_hint(found, -1) == operator.length_hint(expected, -1)
        assert list(itertools.islice(found, 8)) == list(itertools.islice(expected, 8))


def in_a_tuple(pairs, out):
    return (pairs, 1)[0:1]


def appended(pairs, out):
    out.append(pairs)
    return out


def in_a_cell(pairs, out):
    return [(lambda: pairs).__closure__[0].cell_contents]


def in_starred_arguments(pairs, out):
    return (lambda *args: args)(pairs)


def after_a_break(pairs, out):
    psdb.breakgraph()
    return [pairs]


def after_a_fallback(pairs, out):
    psdb.fallback()
    return [pairs]


def through_a_generator(pairs, out):
    return list(each for each in map(iter, [pairs]))


def through_an_opaque_call(pairs, out):
    return [pickle.loads(pickle.dumps(pairs))]


@pytest.mark.parametrize(
    "escape",
    [
        *(in_a_tuple, appended, in_a_cell, in_starred_arguments),
        *(after_a_break, after_a_fallback, through_a_generator, through_an_opaque_call),
    ],
)
def test_every_way_out_gives_the_real_iterator(escape):
    @sot.symbolic_translate
    def function(out):
        pairs = enumerate("abc")
        next(pairs)
        return escape(pairs, out)

    for _ in range(2):
        [pairs] = function([])
        assert (type(pairs), list(pairs)) == (enumerate, [(1, "b"), (2, "c")])
    assert sot.stats().internal_errors == 0


def test_an_iterator_shares_its_state_with_those_built_on_it():
    @sot.symbolic_translate
    def function():
        inner = enumerate("abc")
        return zip(inner), inner

    for _ in range(2):
        outer, inner = function()
        assert [next(inner), next(outer), next(inner)] == [(0, "a"), ((1, "b"),), (2, "c")]


def test_an_iterator_keeps_the_generator_beneath_it():
    function = sot.symbolic_translate(lambda: (enumerate(letter for letter in "ab"), 1))
    assert [list(function()[0]) for _ in range(2)] == [[(0, "a"), (1, "b")]] * 2


def test_nested_iterators_are_captured_whole():
    @sot.symbolic_translate(fullgraph=True)
    def function(x):
        rows = enumerate(zip(map(abs, [-1, -2]), itertools.chain([3], [4])))
        return [x * i + a + b for i, (a, b) in rows], dict(zip("ab", itertools.count()))

    results, table = function(paddle.ones([1]))
    assert ([result.item() for result in results], table) == ([4.0, 7.0], {"a": 0, "b": 1})


def test_stop_iteration_from_a_function_ends_the_loop():
    def stop(*args):
        raise StopIteration

    @sot.symbolic_translate
    def function():
        return [item for item in itertools.starmap(stop, [()])], [item for item in itertools.accumulate([1, 2], stop)]

    assert function() == ([], [1])


@pytest.mark.parametrize("consume", [list, sum, max])
def test_an_iterator_that_cannot_be_followed_is_consumed_in_one_step(consume):
    function = sot.symbolic_translate(lambda numbers: consume(numbers))
    assert function(number for number in range(50)) == consume(range(50))
    assert sot.stats().graph_breaks == 1


def inner_generator():
    yield 1
    raise KeyError


def outer_generator(tag):
    yield from inner_generator()


def test_a_suspended_generator_has_its_own_frame():
    @sot.symbolic_translate(fullgraph=True)
    def function():
        generator = outer_generator("tag")
        next(generator)
        return generator

    for _ in range(2):
        generator = function()
        assert inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED
        assert inspect.getgeneratorlocals(generator) == {"tag": "tag"}
        assert generator.gi_frame.f_lineno == outer_generator.__code__.co_firstlineno + 1
        assert generator.gi_yieldfrom.gi_code.co_name == "inner_generator"
        with pytest.raises(KeyError) as caught:
            next(generator)
        assert [entry.name for entry in traceback.extract_tb(caught.tb)[1:]] == ["outer_generator", "inner_generator"]


def test_what_is_thrown_into_a_generator_does_not_get_the_callers_context():
    @sot.symbolic_translate
    def function():
        generator = inner_generator()
        next(generator)
        try:
            raise OSError
        except OSError:
            try:
                generator.throw(ValueError())
            except ValueError as error:
                return error.__context__

    assert [function(), function()] == [None, None]


def test_a_break_beneath_a_generator_keeps_each_handled_exception_in_its_place():
    def callee():
        try:
            raise KeyError
        except KeyError:
            psdb.breakgraph()
            return type(sys.exception())

    def generator():
        yield callee()
        yield type(sys.exception())

    @sot.symbolic_translate
    def function():
        try:
            raise OSError
        except OSError:
            return [*generator(), type(sys.exception())]

    assert [function(), function()] == [[KeyError, OSError, OSError]] * 2
