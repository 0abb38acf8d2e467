"""What C code does on the way to its result, where a program can tell."""

import builtins
import collections
import contextlib
import itertools
from unittest import mock

import pytest

import sot
from sot import psdb


class Hinting:
    def __init__(self, log):
        self.log, self.left = log, 2

    def __iter__(self):
        self.log.append("iter of the iterator")
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return "a"

    def __length_hint__(self):
        self.log.append("hint")
        return self.left


class Indexed:
    def __init__(self, log):
        self.log = log

    def __len__(self):
        self.log.append("len")
        return 2

    def __getitem__(self, position):
        return "ab"[position]


class Sized(Indexed):
    def __iter__(self):
        self.log.append("iter")
        return Hinting(self.log)


class Listed(list):
    __len__ = Indexed.__len__

    def __init__(self, log):
        self.log = log
        super().__init__("ab")


def starred_target(items):
    _, *rest = items
    return rest


def slice_assignment(items):
    target = [0]
    target[:] = items
    return target


CONSUMERS = [
    *(list, tuple, sorted, collections.deque, starred_target, slice_assignment, "".join),
    lambda items: [0, *items],
    lambda items: max(*items),
    lambda items: dict([items]),
    lambda items: collections.OrderedDict([items]),
    lambda items: len(frozenset(items)),
    lambda items: list(itertools.product(items)),
]


@pytest.mark.parametrize("consume", CONSUMERS)
def test_a_length_is_asked_for_just_when_cpython_asks(same_as_eager, consume):
    def f(cls, log):
        return consume(cls(log)), log

    same_as_eager(lambda jit: [jit(f)(cls, []) for cls in (Hinting, Indexed, Sized, Listed)], fullgraph=True)


@pytest.mark.parametrize("error", [TypeError, KeyError])
def test_a_length_that_fails(same_as_eager, error):
    class Endless(Sized):
        def __len__(self):
            raise error

    def f():
        try:
            return list(Endless([]))
        except KeyError:
            return "failed"

    same_as_eager(lambda jit: jit(f)(), fullgraph=True)


def test_reversed_asks_for_the_length_once(same_as_eager):
    def f(log):
        backwards = reversed(Indexed(log))
        first = next(backwards)
        psdb.fallback()
        return first, type(backwards), list(backwards), log

    same_as_eager(lambda jit: jit(f)([]))


@pytest.mark.parametrize("options", [{}, {"key": lambda item: item}, {"reverse": True}])
def test_a_sort_that_fails_leaves_the_order_that_it_reached(same_as_eager, options):
    def f(items):
        with contextlib.suppress(TypeError):
            items.sort(**options)
        return items

    same_as_eager(lambda jit: jit(f)([3, 1, 2, None, 6, 4, 5]))


def grown_and_shrunk(members):
    members = members | set(range(100, 130))
    for extra in range(100, 130):
        members.remove(extra)
    return members


def after_adding(members):
    members.add(8)
    return list(members)


@pytest.mark.parametrize("order", [after_adding, lambda members: list(members - {0}), lambda members: [*members ^ {1}]])
def test_sets_with_one_order_and_different_tables(same_as_eager, order):
    def scenario(jit):
        return [jit(order)(make(members)) for members in ({1, 2}, {1, 7}) for make in (set, grown_and_shrunk, set)]

    same_as_eager(scenario, fullgraph=True)


def test_a_set_is_removed_as_a_frozenset(same_as_eager):
    same_as_eager(lambda jit: jit(lambda sets: (sets.remove({1}), sets))({frozenset({1})}))


def test_a_frozenset_is_its_own_copy():
    function = sot.symbolic_translate(lambda members: members.copy(), fullgraph=True)
    assert all(function(members) is members for members in (frozenset({1}), frozenset([1])))


def test_an_iterator_inside_another_ones_item_is_real():
    function = sot.symbolic_translate(lambda: next(enumerate(map(zip, ["ab"]))))
    assert [type(function()[1]) for _ in range(2)] == [zip, zip]


@pytest.mark.parametrize("name", ["len", "iter", "next", "isinstance", "tuple"])
def test_only_the_program_calls_a_replaced_builtin(same_as_eager, name):
    def f(calls):
        original = getattr(builtins, name)
        setattr(builtins, name, lambda *args: calls.append(name) or original(*args))
        try:
            psdb.breakgraph() if psdb.in_sot() else None
            return [len("ab"), next(iter("c")), isinstance(1, int), tuple("d")], calls
        finally:
            setattr(builtins, name, original)

    same_as_eager(lambda jit: jit(f)([]))


def test_a_builtin_that_is_patched_around_the_call():
    function = sot.symbolic_translate(lambda items: len(items) + (print(end="") or 1))
    assert function([1]) == 2
    with mock.patch("builtins.len", lambda _: 7):
        patched = function([1])
    assert (patched, function([1]), sot.stats().internal_errors) == (8, 2, 0)


@pytest.mark.parametrize("look_up", [dict.__getitem__, dict.__delitem__, collections.OrderedDict.move_to_end])
def test_a_key_error_names_a_key_that_varies(same_as_eager, look_up):
    def f(table, key):
        try:
            return look_up(table, key)
        except KeyError as error:
            return error.args

    same_as_eager(lambda jit: [jit(f)(collections.OrderedDict(), key) for key in range(4)])


def test_a_property_asks_its_getter_for_its_name(same_as_eager):
    class Getter:
        def __getattr__(self, name):
            raise KeyError(name)

    def f(wrapper):
        try:
            return wrapper.__name__
        except (AttributeError, KeyError) as error:  # the first before Python 3.13
            return type(error)

    same_as_eager(lambda jit: jit(f)(property(Getter(), doc="")))
