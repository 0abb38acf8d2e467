"""Wherever the executor raises an error in CPython's stead, it is the one that this version of CPython raises."""

import re

import pytest

import sot


class Plain:
    pass


class Wrong:
    """Every special method gives something that it should not."""

    def __init__(self, result=None):
        self.result = result

    def _give(self, *args):
        return self.result

    __int__ = __float__ = __index__ = __str__ = __repr__ = __format__ = __bool__ = __len__ = __iter__ = _give


class Refusing:
    __iter__ = __contains__ = __reversed__ = __bool__ = __hash__ = __getitem__ = __call__ = __len__ = __add__ = None


class HalfManager:
    def __enter__(self):
        pass


class Loud:
    def __init__(self):
        return 1


class Patterned:
    __match_args__ = ("a", "a", 1)
    a = 1


class BadPatterned:
    __match_args__ = ["a"]


class Slotted:
    __slots__ = ("a",)

    @property
    def fixed(self):
        return 1


class NotAnError(Exception):
    def __new__(cls):
        return 1


def take(a, b=1, *, c=2):
    return a


def stubborn():
    try:
        yield
    finally:
        yield


STATEMENTS = r"""
a, b = 1 ¦ a, b = [1] ¦ a, b = [1, 2, 3] ¦ a, b = iter([1, 2, 3]) ¦ a, *b, c = [1] ¦ a, b, *c = [] ¦ a, b = Refusing()
[*1] ¦ [*Plain()] ¦ [*Refusing()] ¦ {**1} ¦ {**[]} ¦ {*1} ¦ {[]} ¦ {[]: 1} ¦ {}[[]] ¦ {}[1] ¦ {Refusing()} ¦ [] in {1}
take(*1) ¦ take(**1) ¦ take(1, *2) ¦ take(a=1, **{'a': 2}) ¦ take(**{1: 2}) ¦ take() ¦ take(1, 2, 3) ¦ take(1, cc=2)
raise 1 ¦ raise ValueError from 1 ¦ raise NotAnError ¦ raise ¦ raise Plain ¦ assert [], 'why'
try: 1 / 0\nexcept 1: pass ¦ try: 1 / 0\nexcept (ValueError, Plain): pass
with 1: pass ¦ with HalfManager(): pass ¦ with re.compile(''): pass ¦ with zip(): pass ¦ with itertools.chain(): pass
from os import nothing ¦ from sys import nothing ¦ from os.path import nothing ¦ import nothing_of_this_name
nothing ¦ del a; a = 1 ¦ a; a = 1 ¦ (lambda: a)(); a = 1 ¦ global nothing; del nothing ¦ Plain().a ¦ del Plain().a
Plain.a ¦ operator.nothing ¦ Slotted().a ¦ Slotted().b = 1 ¦ del Slotted().a ¦ Slotted().fixed = 1 ¦ (1).a = 1
int.a = 1 ¦ del Slotted().fixed ¦ getattr(1, 2) ¦ Loud() ¦ Plain(1) ¦ Plain()() ¦ Refusing()() ¦ object(1) ¦ super().a
int(Wrong()) ¦ float(Wrong()) ¦ operator.index(Wrong()) ¦ str(Wrong()) ¦ repr(Wrong()) ¦ format(Wrong()) ¦ iter(Wrong())
bool(Wrong()) ¦ len(Wrong()) ¦ len(Wrong(-1)) ¦ len(Wrong(1 << 70)) ¦ f'{Plain():3}' ¦ format(Plain(), 1) ¦ int(Plain())
iter(Refusing()) ¦ 1 in Refusing() ¦ reversed(Refusing()) ¦ bool(Refusing()) ¦ Refusing()[0] ¦ len(Refusing())
Refusing() + 1 ¦ 1 in Plain() ¦ 1 in 1 ¦ 1 in Wrong() ¦ next([]) ¦ len(zip()) ¦ zip()[0] ¦ -Plain() ¦ round(Plain())
Plain() + 1 ¦ a = Plain(); a += 1 ¦ Plain() ** 2 ¦ divmod(Plain(), 1) ¦ Plain() < 1 ¦ [] < () ¦ {} < {} ¦ print >> 1
[] + () ¦ () + [] ¦ [] * 1.5 ¦ 1.5 * () ¦ [] * Plain() ¦ 'a' * Plain() ¦ 'a' + Plain() ¦ a = []; a *= 1.5 ¦ [] * []
a = []; a += 1 ¦ a = 1; a += 'a' ¦ a = 1; a //= 0 ¦ 1 % 0 ¦ divmod(1, 0) ¦ {1} | [] ¦ {} | [] ¦ a = {}; a |= 1
collections.deque() + 1 ¦ collections.OrderedDict() + 1 ¦ functools.partial(take) + 1 ¦ itertools.count() + 1
[][0] ¦ ()['a'] ¦ [][Plain()] ¦ [][0] = 1 ¦ del [][0] ¦ ()[0] = 1 ¦ del ()[0] ¦ [][:] = 1 ¦ [1][::2] = [] ¦ Plain[0]
[].pop() ¦ [].index(1) ¦ ().index(1) ¦ [1].index(1, 'a') ¦ [].remove(1) ¦ [].extend(1) ¦ [1, 'a'].sort() ¦ [].sort(1)
a = [1]; a.sort(key=a.append) ¦ collections.deque().index(1) ¦ collections.deque().pop() ¦ collections.deque(1)
collections.deque((), -1) ¦ collections.deque([1], 1).insert(0, 1) ¦ collections.deque().extend(1) ¦ list(1) ¦ tuple(1)
dict(1) ¦ dict([1]) ¦ dict([(1, 2), (3,)]) ¦ {}.pop(1) ¦ {}.pop() ¦ {}.popitem() ¦ {}.setdefault([]) ¦ dict.fromkeys(1)
{}.pop(1, 2, 3) ¦ {}.get(1, a=2) ¦ collections.OrderedDict([1]) ¦ collections.OrderedDict([(1,)]) ¦ set(1)
collections.OrderedDict().popitem() ¦ collections.OrderedDict().move_to_end(1) ¦ collections.defaultdict(1)
collections.defaultdict()[1] ¦ set().remove(1) ¦ set().discard([]) ¦ set().union(1) ¦ frozenset(1) ¦ set().update(1)
a = {1: 1}\nfor k in a: a[2] = 1 ¦ a = {1}\nfor k in a: a.add(2) ¦ a = collections.deque([1])\nfor k in a: a.append(1)
min() ¦ min([]) ¦ max(1) ¦ max(1, 2, default=1) ¦ min(1, 'a') ¦ max([1], key=1) ¦ sum(1) ¦ sum(['a']) ¦ sum([], '')
sorted(1) ¦ sorted([], reverse=None.a) ¦ any(1) ¦ ''.join(1) ¦ ''.join([1]) ¦ ''.join(iter([1])) ¦ isinstance(1, 1)
issubclass(1, int) ¦ functools.reduce(take, []) ¦ functools.reduce(take, 1) ¦ functools.partial(1) ¦ abs(Plain(), 1)
zip(1) ¦ list(zip([1], [], strict=True)) ¦ list(zip([], [], [1], strict=True)) ¦ map(take) ¦ map(take, 1) ¦ reversed(1)
enumerate([], "a") ¦ enumerate(1)
filter(None, 1) ¦ list(map(1, [1])) ¦ itertools.count('a') ¦ itertools.repeat(1, 'a')
itertools.islice([], -1) ¦ itertools.islice([], 1, 2, 0) ¦ itertools.islice([], 'a') ¦ itertools.islice([], 1, 2, 3, 4)
itertools.product(1) ¦ itertools.product([], repeat=-1) ¦ itertools.combinations([], -1) ¦ list(itertools.chain(1))
itertools.permutations([], 'a') ¦ list(itertools.starmap(take, [1])) ¦ itertools.zip_longest(1) ¦ itertools.cycle(1)
stubborn().send(1) ¦ a = stubborn(); next(a); a.close() ¦ stubborn().throw(1) ¦ list(next(iter(())) for _ in [1])
a = (next(a) for _ in [1]); next(a) ¦ operator.itemgetter(1)(1) ¦ operator.attrgetter('a.b')(1) ¦ operator.attrgetter(1)
match 1:\n case take(): pass ¦ match 1:\n case int(a, b): pass ¦ match Plain():\n case Plain(a): pass
match Patterned():\n case Patterned(a, b): pass ¦ match BadPatterned():\n case BadPatterned(a): pass
match {1: 1, 2: 2}:\n case {Patterned.a: a, 1: b}: pass
"""


def failure_of(function):
    try:
        function()
    except Exception as error:
        return type(error), str(error), type(error.__context__), getattr(error, "name", None)
    return None


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("statement", re.split(" ¦ |\n", STATEMENTS.strip()))
def test_the_error_is_cpythons(statement):
    namespace = dict(globals())
    exec("def function():\n " + statement.replace(r"\n", "\n "), namespace)
    expected, translated = failure_of(namespace["function"]), sot.symbolic_translate(namespace["function"])
    assert expected is not None
    assert [failure_of(translated), failure_of(translated)] == [expected, expected]
    assert sot.stats().internal_errors == 0
