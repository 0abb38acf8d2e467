import enum
from collections import OrderedDict

import numpy as np
import pytest

from sot_guards import Argument, Distinct, Equals, Is, IsNot, Item, KeysAre, LengthIs, Same, TypeIs, first_failure

X, Y = Argument(0, "x"), Argument(1, "y")


class Thing:
    pass


class Level(enum.IntEnum):
    ONE = 1


def constants():
    """No two are interchangeable, and each call makes new objects where it can."""
    nan, big = float("nan"), int("9" * 30)
    return [
        *(None, 1, True, 1.0, Level.ONE, big, 0.0, -0.0, nan, complex(0.0, nan), complex(-0.0, nan), "ab", b"ab"),
        *((), (big,), (big, nan), ((1,), big), ((True,), big), slice(1, nan), slice(1.0, nan), range(0), range(2, 2)),
        *(frozenset([1, nan]), frozenset([True, nan]), frozenset([nan, float("nan")]), frozenset([1])),
        *(np.float32(0.0), np.float32(-0.0), np.float64(0.0), np.int64(1), np.dtype("int8"), np.dtype("int16")),
    ]


def test_a_constant_matches_only_its_copy(accepts):
    for i, constant in enumerate(constants()):
        assert [j for j, value in enumerate(constants()) if accepts([Equals(X, constant)], value)] == [i]


def test_frozensets_match_in_any_order(accepts):
    assert list(frozenset([0, 8])) != list(frozenset([8, 0]))
    assert accepts([Equals(X, frozenset([0, 8]))], frozenset([8, 0]))


def test_a_comparison_without_a_truth_value_fails(accepts):
    assert not accepts([Equals(X, np.ones(2))], np.ones(2))


@pytest.mark.parametrize("obj", [Thing(), None, [1]], ids=["weak", "None", "strong"])
def test_identity(accepts, obj):
    assert accepts([Is(X, obj), IsNot(Y, obj), Same(X, X)], obj, [1])
    assert not accepts([Is(Y, obj)], obj, [1])
    assert not accepts([IsNot(X, obj)], obj, [1])
    assert not accepts([Same(X, Y)], obj, [1])


def test_a_dead_object_is_not_none(accepts):
    assert not accepts([Is(X, Thing())], None)


def test_type_is_exact(accepts):
    assert [accepts([TypeIs(X, int)], value) for value in (1, True, Level.ONE)] == [True, False, False]


def test_length(accepts):
    assert [accepts([LengthIs(X, 1)], value) for value in ([0], {0: 0}, [], 1)] == [True, True, False, False]


@pytest.mark.parametrize("size", [3, 300])
def test_distinct(accepts, size):
    items = [Item(X, i) for i in range(2 * size)]
    guard = Distinct(tuple(items[:size]), tuple(items[size:]))

    def with_alias(i, j):
        objects = [object() for _ in items]
        objects[i] = objects[j]
        return accepts([guard], objects)

    assert with_alias(0, 0)
    assert with_alias(size, -1)  # the others may alias each other
    assert not with_alias(0, size - 1)
    assert not with_alias(size - 1, -1)


def test_keys(accepts):
    guard = KeysAre(X, ("a", 1))
    assert accepts([guard], {"a": 0, 1: 0})
    for other in ({1: 0, "a": 0}, {"a": 0, True: 0}, {"a": 0}, {"a": 0, 1: 0, 2: 0}, ["a", 1]):
        assert not accepts([guard], other)


def test_keys_follow_move_to_end(accepts):
    ordered = OrderedDict(a=0, b=0)
    ordered.move_to_end("a")
    assert accepts([KeysAre(X, ("b", "a"))], ordered)
    assert not accepts([KeysAre(X, ("a", "b"))], ordered)


def test_a_comparison_may_empty_the_dict(in_c):
    class Saboteur:
        __hash__ = object.__hash__

        def __eq__(self, other):
            victim.clear()
            return True

    for victim in ({Saboteur(): 0, "b": 0}, OrderedDict({Saboteur(): 0, "b": 0})):
        assert in_c([KeysAre(X, (Saboteur(), "b"))], (), [victim]) is None
        assert not victim


def test_guards_deduplicate():
    def build():
        return [Is(X, int), IsNot(X, int), TypeIs(X, int), Equals(X, 1), Equals(X, True), LengthIs(X, 1), Same(X, Y)]

    assert len({*build(), *build(), Distinct((X,), (Y,)), Distinct((X, Y), ())}) == 9


@pytest.mark.parametrize(
    ("guard", "text"),
    [
        (Is(X, None), "x is None (expected None, found 5)"),
        (IsNot(X, 5), "x is not 5 (expected anything but 5, found 5)"),
        (TypeIs(X, Thing), "type(x) is Thing (expected Thing, found int)"),
        (Equals(X, 5.0), "x == 5.0 (expected 5.0, found 5)"),
        (LengthIs(Y, 2), "len(y) == 2 (expected 2, found 1)"),
        (KeysAre(Y, ("b",)), "tuple(y) == ('b',) (expected ('b',), found ('a',))"),
        (Same(X, Item(Y, "b")), "x is y['b'] (expected one object, found 5 and MISSING)"),
        (
            Distinct((X,), (Y, Item(Y, "a"))),
            "distinct(x, others=[y, y['a']]) (expected different objects, found that x is y['a'])",
        ),
        (
            KeysAre(X, ()),
            "tuple(x) == () (expected (), found TypeError: expected OrderedDict or dict, not int)",
        ),
    ],
)
def test_a_failure_gives_both_values(guard, text):
    failure = first_failure([TypeIs(X, int), guard, Is(Y, None)], print, (5, {"a": 5}))
    assert (failure.guard, str(failure)) == (guard, text)
