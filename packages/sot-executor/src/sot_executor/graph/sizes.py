"""Numbers that a graph learns only when it runs, and polynomials over them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

_serials = itertools.count()
_serial_of = operator.attrgetter("serial")


@dataclass(frozen=True, eq=False, slots=True)
class Symbol:
    """A Python int or float that is an input of the graph, or a size that a node finds. `hint` is its traced value."""

    name: str
    hint: int | float
    from_data: bool = False  # a node defines it, and it may be 0
    serial: int = field(default_factory=_serials.__next__, repr=False)

    def __str__(self) -> str:
        return self.name


Monomial: TypeAlias = tuple[Symbol, ...]


@dataclass(frozen=True, slots=True)
class Poly:
    """An integer polynomial in normal form, so that `==` proves two sizes equal.

    It always mentions a symbol: arithmetic that cancels them all returns a plain int.
    """

    terms: tuple[tuple[Monomial, int], ...]

    @staticmethod
    def of(symbol: Symbol) -> Poly:
        return Poly((((symbol,), 1),))

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *terms_of(other)]) if other else self

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        pairs = itertools.product(self.terms, terms_of(other))
        return _collect((left + right, a * b) for (left, a), (right, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return 0 if self == other else self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def symbols(self) -> Iterator[Symbol]:
        return iter({symbol: None for monomial, _ in self.terms for symbol in monomial})

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        total: Size = 0
        for monomial, coefficient in self.terms:
            total += product([coefficient, *(values.get(s, Poly.of(s)) for s in monomial)])
        return total

    def __str__(self) -> str:
        def spell(monomial: Monomial, coefficient: int) -> str:
            scale = [] if coefficient == 1 and monomial else [str(coefficient)]
            return "*".join([*scale, *map(str, monomial)])

        return " + ".join(itertools.starmap(spell, self.terms)).replace("+ -", "- ")


Size: TypeAlias = int | Poly


class Sizes(Protocol):
    """What a shape rule may ask about sizes. An answer that does not follow from earlier ones becomes a guard."""

    def equal(self, left: Size, right: Size) -> bool: ...
    def less(self, left: Size, right: Size) -> bool: ...
    def static(self, size: Size) -> int: ...
    def setting(self, size: Size) -> Size: ...

    # These guard no answer. A result that is no polynomial is a new symbol, which is computed for each call.
    def simplify(self, size: Size) -> Size: ...
    def floordiv(self, dividend: Size, divisor: Size) -> Size: ...
    def mod(self, dividend: Size, divisor: Size) -> Size: ...
    def minimum(self, left: Size, right: Size) -> Size: ...
    def maximum(self, left: Size, right: Size) -> Size: ...
    def apply(self, function: Callable[..., int], *operands: Size | Symbol, least: float = ...) -> Size: ...


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Poly) else (((), size),)


def is_from_data(size: Size) -> bool:
    return isinstance(size, Poly) and any(symbol.from_data for symbol in size.symbols())


def hint(size: Size) -> int:
    """The value that `size` had when it was traced."""
    if not isinstance(size, Poly):
        return size
    return sum(c * math.prod(int(s.hint) for s in monomial) for monomial, c in terms_of(size))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor`, if the divisor is a single term that divides every term."""
    if divisor != 0 and dividend in (0, divisor):
        return int(dividend != 0)
    (factors, scale), *rest = terms_of(divisor)
    if rest or scale == 0:
        return None
    quotient = []
    for monomial, coefficient in terms_of(dividend):
        remaining = list(monomial)
        for factor in factors:
            if factor not in remaining:
                return None
            remaining.remove(factor)
        if coefficient % scale:
            return None
        quotient.append((tuple(remaining), coefficient // scale))
    return _collect(quotient)


def split_multiples(size: Size, divisor: int) -> tuple[Size, Size]:
    """`whole` and `rest` with `size == whole * divisor + rest`, where `rest` has the terms that do not divide."""
    terms = terms_of(size)
    whole = _collect((monomial, c // divisor) for monomial, c in terms if c % divisor == 0)
    return whole, _collect((monomial, c) for monomial, c in terms if c % divisor)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        key = tuple(sorted(monomial, key=_serial_of)) if len(monomial) > 1 else monomial
        sums[key] = sums.get(key, 0) + coefficient
    kept = [(monomial, coefficient) for monomial, coefficient in sums.items() if coefficient]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [symbol.serial for symbol in term[0]]))
    return Poly(tuple(kept))
