"""What every random program can use. It is executed afresh for each run, so its globals are the program's."""

import copy  # noqa: F401
import math  # noqa: F401
import operator  # noqa: F401
import sys  # noqa: F401
from collections import Counter, OrderedDict, defaultdict, deque  # noqa: F401
from contextlib import contextmanager, suppress  # noqa: F401
from functools import cached_property, partial, reduce  # noqa: F401
from itertools import accumulate, chain, count, cycle, islice, pairwise, product, repeat, starmap, zip_longest  # noqa: F401
from operator import attrgetter, itemgetter  # noqa: F401
from types import SimpleNamespace

import paddle
from fuzz_records import Colour, Pair, Point  # noqa: F401

from sot import psdb

COUNT = 0
SHARED = [1, 2]
TABLE = {"k": 1}
WEIGHT = paddle.ones([1, 2])
ROWS = paddle.zeros([1], "int64")  # now and then out of range, which no guard can see
RATE = 0.5
NESTED = [[1], [2, 3]]
SPACE = SimpleNamespace(v=1, items=[5], t=WEIGHT)
log = []
kept = []


class Trouble(Exception):
    def __init__(self, code):
        super().__init__("trouble", code)
        self.code = code


class Box:
    __match_args__ = ("v",)
    __hash__ = None
    shared = 1

    def __init__(self, v, items):
        self.v, self.items, self.t = v, items, WEIGHT

    @classmethod
    def make(cls, v):
        return cls(v, [v])

    @property
    def double(self):
        return self.v * 2

    @double.setter
    def double(self, value):
        if value < 0:
            raise Trouble(value)
        self.v = value // 2

    @cached_property
    def lazy(self):
        return len(self.items)

    def bump(self, by):
        self.v += by
        return self.v

    def __call__(self, v):
        return v - self.v

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, value):
        self.items[index] = value

    def __add__(self, other):
        return type(self)(self.v + other, self.items) if other != 2 else NotImplemented

    def __radd__(self, other):
        return self

    def __eq__(self, other):
        log.append("eq")
        return self.v == other.v if isinstance(other, Box) else NotImplemented

    def __repr__(self):
        return f"{type(self).__name__}({self.v})"


class Child(Box):
    def bump(self, by):
        return pause(super().bump(by + 1))

    def __iter__(self):
        yield self.v
        yield from self.items[:2]

    def __iadd__(self, other):
        self.v += other
        return self

    def __bool__(self):
        return self.v > 0

    def __getattr__(self, name):
        if name != "extra":
            raise AttributeError(name)
        return 7


class Indexed:
    __slots__ = ("size",)

    def __init__(self, size):
        self.size = size % 3

    def __len__(self):
        log.append("len")
        return self.size

    def __getitem__(self, index):
        return range(self.size)[index]


class Countdown:
    def __init__(self, start):
        self.left = start % 4

    def __iter__(self):
        log.append("iter")
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Manager:
    def __init__(self, v, swallows=False):
        self.v, self.swallows = v, swallows

    def __enter__(self):
        log.append("enter")
        return self.v

    def __exit__(self, kind, error, traceback):
        log.append(describe(pause(error) if self.v == 2 else error))
        return self.swallows


@contextmanager
def managed(items):
    log.append("begin")
    try:
        yield items
    except LookupError as error:
        log.append(describe(error))
    finally:
        log.append(len(items))


def pause(value):
    psdb.breakgraph()
    return value


def give_up(value):
    psdb.fallback()
    return value


def scaled(v, by=2):
    return v * by % 11


def remember(v, seen=[]):  # noqa: B006 - state in a default is the point
    seen.append(v)
    return seen[len(seen) // 2]


def keywords(**named):
    return named


def keep(generator):
    """A generator with clean-up to do is kept alive, since when it is finalised is not part of the promise."""
    kept.append(generator)
    return generator


def drive(generator, plan):
    first = next(generator, None)
    if plan % 3 == 0:
        return first, generator.close()
    return first, generator.send(plan) if plan % 3 == 1 else generator.throw(ValueError(plan))


def describe(error):
    if error is None:
        return None
    return type(error).__name__, error.args, type(error.__context__).__name__, type(error.__cause__).__name__


def depth_of(error):
    return 0 if error is None else 1 + depth_of(error.__context__)


def lines_of(error):
    lines, entry = [], error and error.__traceback__
    while entry:
        if entry.tb_frame.f_globals is globals():
            lines.append(entry.tb_lineno)
        entry = entry.tb_next
    return lines


def _make_counter():
    calls = 0

    def counter():
        nonlocal calls
        calls += 1
        return calls

    return counter


counter = _make_counter()
SLOTS = Indexed(1)
