"""The object protocols run the user's code exactly when CPython does."""

import collections
import copy
import operator
import sys
import types
import warnings

import paddle
import pytest

import sot
from sot import psdb

calls = []


class Watching(type):
    def __getattribute__(cls, name):
        calls.append(f"class {name}")
        return super().__getattribute__(name)

    def __eq__(cls, other):
        calls.append("class ==")
        return cls is other

    def __hash__(cls):
        calls.append("class hash")
        return 1


class Watched(metaclass=Watching):
    def __getattribute__(self, name):
        calls.append(name)
        return super().__getattribute__(name)

    def __call__(self):
        return 1

    def __iter__(self):
        return iter([1])


class WatchedError(Exception, metaclass=Watching):
    def __getattribute__(self, name):
        calls.append(name)
        return super().__getattribute__(name)


class Key:
    def __hash__(self):
        calls.append("hash")
        return 1


def catch(error):
    try:
        raise error
    except Exception:
        return 1


def match(subject):
    match subject:
        case [] | {} | int():
            return 0
    return 1


USES = r"""
w is None ¦ w == 1 ¦ [w] == [1] ¦ w in [1, 'a'] ¦ {w: 1}[w] ¦ w in {1} ¦ bool(w) ¦ w() ¦ list(w) ¦ callable(w)
setattr(w, 'a', 1) ¦ getattr(w, 'b', 0) ¦ isinstance(w, int) ¦ type(w) is int ¦ bool(type(w)()) ¦ match(w) ¦ len([w])
psdb.breakgraph() or w is None ¦ psdb.fallback() or w is None ¦ len(repr(w)) ¦ len(vars(w)) ¦ sum([1.5], 0 * w())
{}.keys() == w ¦ [] == w ¦ 1 == w ¦ (1).__add__(w) ¦ len({type(w)}) ¦ catch(WatchedError) ¦ catch(WatchedError())
len([id(w), hash(w)]) ¦ {}.setdefault(Key(), 1) ¦ {1: 1}.pop(Key(), 1) ¦ {1}.discard(Key()) ¦ len(keyed.copy())
len(dict(keyed)) ¦ len(keyed | keyed) ¦ keyed == {**keyed} ¦ len(set(keyed)) ¦ len(collections.OrderedDict(keyed))
keyed.copy().popitem()[1] ¦ len(list(ordered)) ¦ ordered.__setitem__('a', 1) ¦ len(dict.fromkeys(keyed))
"""


@pytest.mark.parametrize("use", USES.strip().replace("\n", " ¦ ").split(" ¦ "))
def test_no_code_of_the_users_runs_that_eager_would_not_run(use):
    function = eval(f"lambda w, keyed, ordered: {use}")

    def observe(function):
        arguments = Watched(), {Key(): 1}, collections.OrderedDict({Key(): 1})
        calls.clear()
        return function(*arguments), calls.copy()

    expected, translated = observe(function), sot.symbolic_translate(function)
    assert [observe(translated), observe(translated)] == [expected, expected]
    assert sot.stats().internal_errors == 0


@pytest.fixture
def twice():
    """The result of a translated call, which must be the same when it is made again."""

    def call(function):
        translated = sot.symbolic_translate(function)
        first = translated()
        assert translated() == first
        assert sot.stats().internal_errors == 0
        return first

    return call


def test_deleting_an_attribute_of_a_function_resets_it(twice):
    def function():
        def inner(a=1):
            """Text."""

        del inner.__doc__, inner.__defaults__
        return inner.__doc__, inner.__defaults__

    assert twice(function) == (None, None)


def test_an_empty_cell_raises(twice):
    cell = types.CellType()

    def function():
        try:
            return cell.cell_contents
        except ValueError as error:
            return str(error)

    assert twice(function) == "Cell is empty"


def test_special_methods_are_bound_as_descriptors(twice):
    class Odd(dict):
        __setattr__ = dict.__setitem__
        __delitem__ = staticmethod(lambda *args: calls.append(args))

    def function():
        odd = Odd()
        odd.a = 1
        del odd["b"]
        return dict(odd), calls.pop()

    assert twice(function) == ({"a": 1}, ("b",))


def test_a_comparison_ignores_a_descriptor_that_fails(twice):
    class Failing:
        @property
        def __eq__(self):
            raise AttributeError

    assert twice(lambda: Failing() == Failing()) is False


def test_the_index_of_an_int_is_the_int(twice):
    class Odd(int):
        def __index__(self):
            return 8

    assert twice(lambda: operator.index(Odd(7))) == 7


def test_anything_with_bases_passes_for_a_class(twice):
    abstract = types.SimpleNamespace(__bases__=())
    assert twice(lambda: isinstance(1, abstract)) is False


def test_the_error_of_a_getattr_hook_names_the_attribute(twice):
    class Hooked:
        def __getattr__(self, name):
            raise AttributeError

    def function():
        try:
            Hooked().colour
        except AttributeError as error:
            return error.name, type(error.obj)

    assert twice(function) == ("colour", Hooked)


def test_none_has_methods(twice):
    assert twice(lambda: None.__ne__(None)) is False


def test_a_tuple_that_is_left_as_it_was_is_not_copied(twice):
    pair = (1, [])
    assert twice(lambda: (pair * 1 is pair, pair + () is pair)) == (True, True)


def test_a_search_sees_changes_that_its_comparisons_make(twice):
    class Emptying:
        def __init__(self, victim):
            self.victim = victim

        def __eq__(self, other):
            self.victim.clear()
            return False

    def function():
        items = [0, 1]
        items[0] = Emptying(items)
        return 1 in items

    assert twice(function) is False


def test_a_list_is_empty_while_its_keys_are_computed(twice):
    def function():
        items, seen = [2, 1], []
        items.sort(key=lambda item: seen.append(len(items)) or item)
        return items, seen

    assert twice(function) == ([1, 2], [0, 0])


def test_a_plain_object_is_still_copied_without_a_break():
    class Plain:
        pass

    original = Plain()
    original.a = 1
    copy.copy(original)
    assert sot.symbolic_translate(lambda: copy.copy(original).a, fullgraph=True)() == 1


def test_a_deprecated_operation_warns_on_every_call():
    function = sot.symbolic_translate(lambda: bool(NotImplemented))
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(), function()
    assert [warning.category for warning in caught] == [DeprecationWarning] * 2


def test_locals_is_one_dict_for_each_frame_before_3_13(twice):
    def function():
        first = locals()
        later = 1
        return first is locals(), "later" in first

    assert twice(function) == ((False, False) if sys.version_info >= (3, 13) else (True, True))


def test_one_use_of_locals_is_captured():
    function = sot.symbolic_translate(lambda x, n: locals()["x"] + n, fullgraph=True)
    assert function(paddle.ones([1]), 2).item() == 3.0


def test_locals_of_a_generator_expression_survive_a_fallback(twice):
    assert twice(lambda: list(psdb.fallback() or sorted(locals()) for item in [1])) == [[".0", "item"]]


def test_the_difference_of_keys_has_cpythons_order(twice):
    table = dict.fromkeys([8, 1, 2, 3, 4, 5])
    assert twice(lambda: list(table.keys() - {2, 3, 4, 5})) == list(table.keys() - {2, 3, 4, 5}) == [1, 8]
