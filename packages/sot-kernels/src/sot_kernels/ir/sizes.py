"""Sizes that are known only at run time, and arithmetic on them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

_Terms: TypeAlias = Mapping[tuple[str, ...], int]

_USUAL_SIZE = 128

# For a pure function of types, shapes or strides. Each layer of a model asks what the one before did.
memoized = functools.lru_cache(4096)


@dataclass(frozen=True, slots=True)
class Dim:
    """A sum of products of named integers. Equal sums compare equal, and a constant one is a plain int."""

    terms: tuple[tuple[tuple[str, ...], int], ...]
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash(self.terms))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Dim, (self.terms,)  # the hash of a string differs between processes

    def __add__(self, other: Size) -> Size:
        return _sum(self, other) if other else self

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Size) -> Size:
        return self + -1 * other

    def __rsub__(self, other: int) -> Size:
        return other + -1 * self

    def resolve(self, values: Mapping[str, int]) -> int:
        return sum(scale * math.prod(values[name] for name in names) for names, scale in self.terms)

    def __repr__(self) -> str:
        return "+".join("*".join(names if k == 1 and names else (str(k), *names)) for names, k in self.terms)


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def dim(name: str) -> Dim:
    """An integer that is an argument of the compiled program."""
    return Dim((((name,), 1),))


def names_in(size: Size) -> set[str]:
    return {name for names in _terms(size) for name in names}


def resolve(size: Size, values: Mapping[str, int]) -> int:
    return size.resolve(values) if isinstance(size, Dim) else size


def constant_term(size: Size) -> int:
    return _terms(size).get((), 0)


def estimate(size: Size) -> int:
    """A number by which to rank sizes. Nothing may rely on it to be right."""
    if isinstance(size, int):
        return size
    return sum(abs(scale) * _USUAL_SIZE ** len(names) for names, scale in size.terms)


def map_dims(change: Callable[[Dim], Size], tree: Any) -> Any:
    """Replace each `Dim` in nested tuples, named or not."""
    if isinstance(tree, tuple):
        items = [map_dims(change, item) for item in tree]
        return tuple(items) if type(tree) is tuple else type(tree)(*items)
    return change(tree) if isinstance(tree, Dim) else tree


def dims_in(tree: object) -> set[Dim]:
    if isinstance(tree, tuple):
        return {size for item in tree for size in dims_in(item)}
    return {tree} if isinstance(tree, Dim) else set()


def volume(shape: Iterable[Size]) -> Size:
    return math.prod(shape)


@memoized
def dense_strides(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    return tuple(volume(shape[axis + 1 :]) for axis in range(len(shape)))


def inner_product(left: Iterable[Size], right: Iterable[Size]) -> Size:
    return sum(itertools.starmap(operator.mul, zip(left, right, strict=True)), start=0)


@memoized
def quotient(size: Size, divisor: Size) -> Size | None:
    """Found only if it is a single term."""
    (names, scale), (shared, factor) = (max(_terms(x).items(), key=lambda t: (len(t[0]), t)) for x in (size, divisor))
    result = _normal({tuple((Counter(names) - Counter(shared)).elements()): scale // factor})
    return result if result * divisor == size else None


def remainder(size: Size, divisor: int) -> int | None:
    """Found only if it is the same whatever the names stand for."""
    varies = any(scale % divisor for names, scale in _terms(size).items() if names)
    return None if varies else constant_term(size) % divisor


def may_exceed(size: Size, limit: int) -> bool:
    return isinstance(size, Dim) or size > limit


@memoized
def _sum(size: Dim, other: Size) -> Size:
    total = dict(size.terms)
    for names, scale in _terms(other).items():
        total[names] = total.get(names, 0) + scale
    return _normal(total)


@memoized
def _product(size: Dim, other: Size) -> Size:
    total: dict[tuple[str, ...], int] = {}
    for (names, scale), (more, factor) in itertools.product(size.terms, _terms(other).items()):
        joined = tuple(sorted(names + more))
        total[joined] = total.get(joined, 0) + scale * factor
    return _normal(total)


def _terms(size: Size) -> _Terms:
    return dict(size.terms) if isinstance(size, Dim) else {(): size}


def _normal(terms: _Terms) -> Size:
    kept = sorted(((names, scale) for names, scale in terms.items() if scale), reverse=True)
    return Dim(tuple(kept)) if kept and kept[0][0] else terms.get((), 0)
