import functools
import itertools
import operator
import weakref

import paddle
import pytest


def three_calls(function):
    return lambda jit: [jit(function)(paddle.rand([2, 3])) for _ in range(3)]


def test_wraps_on_functions_that_the_call_makes(same_as_eager):
    def f(x):
        def plus_one(inner):
            @functools.wraps(inner)
            def wrapper(*args):
                return inner(*args) + 1

            return wrapper

        @plus_one
        def double(y: int) -> float:
            return y * 2

        double.__annotations__["extra"] = str
        return double(x), double.__name__, double.__wrapped__.__annotations__, (lambda: 0).__annotations__

    same_as_eager(three_calls(f), fullgraph=True)


def test_methodcaller(same_as_eager):
    same_as_eager(three_calls(lambda x: list(map(operator.methodcaller("sum", axis=0), [x, -x]))), fullgraph=True)


def test_an_object_that_stands_for_an_index(same_as_eager):
    class Position:
        def __init__(self, number):
            self.number = number

        def __index__(self):
            return self.number

    def f(position):
        try:
            return ["a", "b"][position], ("c", "d")[position]
        except IndexError as error:
            return str(error)

    same_as_eager(lambda jit: [jit(f)(Position(number)) for number in (0, 1, -2, 2, 1 << 70)], fullgraph=True)


ITERATORS = [
    lambda items: itertools.takewhile(lambda n: n < 3, items),
    lambda items: itertools.dropwhile(lambda n: n < 3, items),
    lambda items: itertools.filterfalse(lambda n: n % 2, items),
    lambda items: itertools.filterfalse(None, items),
    lambda items: itertools.compress(items, [1, 0, 1, 1]),
    lambda items: itertools.combinations_with_replacement(items, 2),
    lambda items: iter(iter(items).__next__, 2),
    lambda items: iter(functools.partial(next, iter(items)), None),
]
if hasattr(itertools, "batched"):
    ITERATORS.append(lambda items: itertools.batched(items, 3))


@pytest.mark.parametrize("make", ITERATORS)
def test_itertools_takes_just_the_items_that_it_needs(same_as_eager, make):
    def f(x):
        items = iter([0, 1, 3, 2, 0, 5, 6])
        return x + 1, list(make(items)), list(items)

    same_as_eager(three_calls(f), fullgraph=True)


@pytest.mark.parametrize("make", ITERATORS)
@pytest.mark.parametrize("taken", [0, 1, 3])
def test_a_half_used_iterator_that_is_returned_goes_on_from_there(same_as_eager, make, taken):
    def f():
        iterator = make([0, 1, 3, 2, 0, 5, 6])
        return [next(iterator, None) for _ in range(taken)], iterator

    same_as_eager(lambda jit: [(first, type(rest), list(rest)) for first, rest in (jit(f)(), jit(f)())])


def test_weak_dictionaries_are_read_live(same_as_eager):
    class Key:
        pass

    def scenario(jit):
        first, second = Key(), Key()
        scales, seen = weakref.WeakKeyDictionary({first: 2}), []
        f = jit(lambda key, x: (x * scales.get(key, -1), key in scales))
        for change in (dict, dict, lambda: scales.update({second: 3}), scales.clear):
            change()
            seen += [f(first, paddle.ones([1])), f(second, paddle.ones([1]))]
        return seen

    same_as_eager(scenario, fullgraph=True)
