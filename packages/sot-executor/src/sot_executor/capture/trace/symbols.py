"""Sizes, numbers and strings that vary from call to call, and what has been assumed about them.

A varying value is an expression over sources, which the guard machine evaluates on each hit. Ints
are kept as polynomials too, so that most questions about sizes are settled without a guard.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sot_executor.capture.trace.data_sizes import DataSizes
from sot_executor.capture.trace.literals import NUMPY_SCALARS
from sot_executor.capture.trace.profile import Profile
from sot_executor.capture.trace.value import Value, const
from sot_executor.graph import Poly, Size, Symbol
from sot_executor.graph.sizes import exact_quotient, hint, is_from_data, split_multiples, terms_of
from sot_guards import Call, Constant, Dimension, Equals, Guard, Is, Source, TypeIs

MAX_DEPTH = 50  # of one expression; a value that was computed in more steps is specialised
_MAX_TERMS = 8
_MAX_DEGREE = 6
_UNBOUNDED = (-math.inf, math.inf)
_ON_DATA = (operator.floordiv, operator.mod, min, max)
_MAY_VARY = NUMPY_SCALARS | (int, float, str)


@dataclass(frozen=True, slots=True)
class Varying:
    """The `parts` of a float, string or NumPy scalar that varies. Those of an int are a `Poly`."""

    depth: int = 0


class Symbols:
    def __init__(
        self, assume: Callable[[Guard], None], profile: Profile, dynamic: bool | None, data: DataSizes
    ) -> None:
        self.data = data
        self._assume = assume
        self._profile = profile
        self._dynamic = dynamic
        self.sources: dict[Symbol, Source] = {}
        self._by_source: dict[Source, Symbol] = {}
        self._depths: dict[Symbol, int] = {}
        self._bounds: dict[Symbol, tuple[float, float]] = {}
        self._solved: dict[Symbol, Size] = {}
        self._operands: dict[Symbol, tuple[Size, ...]] = {}  # of the symbols that `apply` made
        self._least_from_data = 0

    # What varies

    @property
    def exist(self) -> bool:
        return bool(self._bounds)

    def from_data(self, now: int) -> Symbol:
        """A size that the node being recorded defines."""
        return self._declared(self.data.new(now))

    def _declared(self, symbol: Symbol) -> Symbol:
        self._depths[symbol], self._bounds[symbol] = 0, (0, math.inf)
        return symbol

    @contextmanager
    def presuming_no_empty_data(self) -> Iterator[None]:
        """For a shape rule. Where a size from data is 0 after all, the graph checks the op's results."""
        self._least_from_data = 1
        try:
            yield
        finally:
            self._least_from_data = 0

    def varies(self, value: Value) -> bool:
        """Whether `value` is symbolic. The first time, this decides it."""
        cls = type(value.obj)
        if value.known or value.is_new or cls not in _MAY_VARY:
            return False
        if value.parts is None:
            if not (self._profile.has_varied if cls is str else self._profile.is_dynamic)(value.source, value.obj):
                return False
            self._assume(TypeIs(value.source, cls))
            self.let_vary(value)
        return True

    def vary_together(self, *ints: Value) -> None:
        """One of these varies. The length where a loop began, or where it will end, changes with the next call."""
        for value in ints:
            if not (value.known or value.is_new) and value.parts is None and self._profile.is_local(value.source):
                self.let_vary(value)

    def let_vary(self, value: Value, depth: int = 0) -> None:
        """Make symbolic a number or a string whose type has been guarded."""
        value.typed = True
        value.parts = Poly.of(self.symbol(value.source, value.obj)) if type(value.obj) is int else Varying(depth)

    def symbol(self, source: Source, now: float, least: float = -math.inf, depth: int = 0) -> Symbol:
        if source not in self._by_source:
            symbol = self._by_source[source] = Symbol(f"s{len(self.sources)}", now)
            self.sources[symbol], self._depths[symbol] = source, depth
            self._bounds[symbol] = (least, math.inf)
        return self._by_source[source]

    # Between values, sizes and sources

    def size_of(self, value: Value) -> Size:
        """An int value as a size: a polynomial if it varies, and otherwise a guarded constant."""
        if self.varies(value):
            return self.simplify(value.parts)
        if not value.known:
            self.specialise(value)
        return int(value.obj)

    def value_of(self, size: Size) -> Value:
        size = self.simplify(size)
        if isinstance(size, int):
            return const(size)
        if len(size.terms) > _MAX_TERMS or len(size.terms[0][0]) > _MAX_DEGREE:
            return self.derived(self.source_of_size(size), hint(size), 1 + self.depth_of_size(size))
        return Value(hint(size), size, size)

    def source_of(self, value: Value) -> Source:
        origin = value.origin
        if isinstance(origin, Poly):
            return self.source_of_size(origin)
        return Constant(value.obj) if value.known and type(value.obj) in (int, float, str) else value.source

    def source_of_size(self, size: Size) -> Source:
        def combine(function: Callable[..., Any], sources: Sequence[Source]) -> Source:
            return functools.reduce(lambda left, right: Call(function, (left, right)), sources)

        def term(monomial: tuple[Symbol, ...], coefficient: int) -> Source:
            scale = [] if coefficient == 1 and monomial else [Constant(coefficient)]
            return combine(operator.mul, [*(self.sources[symbol] for symbol in monomial), *scale])

        if self.data.count and is_from_data(self.simplify(size)):
            raise self.data.unknown()
        return combine(operator.add, [term(*pair) for pair in terms_of(self.simplify(size))])

    def depth_of(self, value: Value) -> int:
        parts = value.parts
        return self.depth_of_size(parts) if isinstance(parts, Poly) else getattr(parts, "depth", 0)

    def depth_of_size(self, size: Size) -> int:
        return max((self._depths[s] for monomial, _ in terms_of(size) for s in monomial), default=0)

    def derived(self, source: Source, obj: float | str, depth: int, least: float = -math.inf) -> Value:
        """The result of a pure function of varying values. The guard also shows that it does not raise."""
        if isinstance(obj, bool):
            self._assume(Is(source, obj))
            return const(obj)
        self._assume(TypeIs(source, type(obj)))
        parts = Poly.of(self.symbol(source, obj, least, depth)) if isinstance(obj, int) else Varying(depth)
        value = Value(obj, source, parts)
        value.typed = True
        return value

    def plus(self, value: Value, offset: int) -> Value:
        return self.value_of(self.size_of(value) + offset) if offset else value

    # Arithmetic that polynomials lack

    def apply(self, function: Callable[..., int], *operands: Size | Symbol, least: float = -math.inf) -> Size:
        """A size that is a pure function of sizes, and of the symbols of floats."""
        floats = [operand for operand in operands if isinstance(operand, Symbol)]
        sizes = tuple(self.simplify(operand) for operand in operands if not isinstance(operand, Symbol))
        now = function(*(operand.hint if isinstance(operand, Symbol) else hint(operand) for operand in operands))
        depth = 1 + max([*map(self.depth_of_size, sizes), *map(self._depths.__getitem__, floats)])
        if self.data.count and any(map(is_from_data, sizes)):
            if floats or least < 0 or function not in _ON_DATA or self.data.op is None:
                raise self.data.unknown()
            return Poly.of(self._declared(self.data.compute(function, sizes, now)))
        if depth > MAX_DEPTH or (not floats and all(isinstance(size, int) for size in sizes)):
            for operand in operands:
                self.fix_float(operand) if isinstance(operand, Symbol) else self.static(operand)
            return now
        sources = [self.sources[each] if isinstance(each, Symbol) else self.source_of_size(each) for each in operands]
        result = self.derived(Call(function, tuple(sources)), now, depth, least)
        if not floats:
            self._operands[self._by_source[result.source]] = sizes
        return self.simplify(result.parts)

    def minimum(self, left: Size, right: Size) -> Size:
        return self._extreme(min, left, right)

    def maximum(self, left: Size, right: Size) -> Size:
        return self._extreme(max, left, right)

    def _extreme(self, choose: Callable[..., Any], left: Size, right: Size) -> Size:
        """`min` or `max` of two sizes, with no guard on their order."""
        left, right = self.simplify(left), self.simplify(right)
        low, high = self._range(left - right)
        if low >= 0 or high <= 0:
            return left if (low >= 0) == (choose is max) else right
        return self.apply(choose, left, right, least=choose(self._range(left)[0], self._range(right)[0]))

    def floordiv(self, dividend: Size, divisor: Size) -> Size:
        dividend, divisor = self.simplify(dividend), self.simplify(divisor)
        positive = self._range(divisor)[0] > 0
        quotient = exact_quotient(dividend, divisor) if positive else None
        if quotient is not None:
            return quotient
        if positive and isinstance(divisor, int):
            whole, dividend = split_multiples(dividend, divisor)
            if isinstance(whole, Poly):
                return whole + self.floordiv(dividend, divisor)
            dividend += whole * divisor
        least = 0 if positive and self._range(dividend)[0] >= 0 else -math.inf
        return self.apply(operator.floordiv, dividend, divisor, least=least)

    def mod(self, dividend: Size, divisor: Size) -> Size:
        dividend, divisor = self.simplify(dividend), self.simplify(divisor)
        positive = self._range(divisor)[0] > 0
        if positive and exact_quotient(dividend, divisor) is not None:
            return 0
        return self.apply(operator.mod, dividend, divisor, least=0 if positive else -math.inf)

    # Questions, whose answers are guarded

    def simplify(self, size: Size) -> Size:
        while isinstance(size, Poly) and not self._solved.keys().isdisjoint(size.symbols()):
            size = size.substitute(self._solved)
        return size

    def equal(self, left: Size, right: Size) -> bool:
        difference = self.simplify(left - right)
        low, high = self._range(difference)
        if isinstance(difference, int) or low > 0 or high < 0:
            return difference == 0
        if hint(difference) != 0:
            if low == 0 or high == 0:
                self.less(0, difference if low == 0 else -difference)
            else:
                self._note(operator.eq, left, right, False)
            return False
        self._note(operator.eq, left, right, True)
        if isinstance(difference := self.simplify(difference), Poly):
            self._solve(difference)
        return True

    def less(self, left: Size, right: Size) -> bool:
        difference = self.simplify(left - right)
        low, high = self._range(difference)
        if isinstance(difference, int) or not low < 0 <= high:
            return high < 0
        self._note(operator.lt, left, right, answer := hint(difference) < 0)
        self._narrow(self.simplify(-difference - 1 if answer else difference))
        return answer

    def _note(self, relation: Callable[[int, int], bool], left: Size, right: Size, answer: bool) -> None:
        left, right = self.simplify(left), self.simplify(right)
        if is_from_data(left) or is_from_data(right):
            self.stay_empty(x for size in (left, right) if isinstance(size, Poly) for x in size.symbols())
            self.data.bet(relation, left, right, answer)
        elif relation is operator.eq and answer and isinstance(right, int):
            self._assume(Equals(self.source_of_size(left), right))
        else:
            self._assume(Is(Call(relation, (self.source_of_size(left), self.source_of_size(right))), answer))

    def stay_empty(self, symbols: Iterable[Symbol]) -> None:
        """Bet on the sizes from data that are 0 now: what happens to an empty tensor says little about any other."""
        for symbol in symbols:
            if symbol.from_data and symbol.hint == 0 and self._solved.get(symbol) != 0:
                self.data.bet(operator.eq, Poly.of(symbol), 0, True)
                self._substitute(symbol, 0)

    def static(self, size: Size) -> int:
        """The size as an int, which every later call must have too."""
        size = self.simplify(size)
        if isinstance(size, Poly):
            if is_from_data(size) and not ((op := self.data.op) and (op.writes or op.random)):
                raise self.data.unknown()  # that bet would be lost, and a pure op can run again
            for symbol in size.symbols():
                self.equal(Poly.of(symbol), int(symbol.hint))
        return hint(size)

    def setting(self, size: Size) -> Size:
        """An attribute of an op, such as a stride. It is made static if only `dynamic=True` made it symbolic."""
        size = self.simplify(size)
        sources = [*map(self.sources.get, size.symbols())] if isinstance(size, Poly) else []
        is_plain = self._dynamic and not any(isinstance(source, (Dimension, Call)) for source in sources)
        return self.static(size) if is_plain else size

    def fix_float(self, symbol: Symbol) -> None:
        self._assume(Equals(self.sources[symbol], symbol.hint))

    def specialise(self, value: Value) -> None:
        if isinstance(value.parts, Poly):
            self.equal(value.parts, value.obj)
        else:
            self._assume(Equals(value.source, value.obj))
        value.typed = value.known = True

    def _range(self, size: Size) -> tuple[float, float]:
        if not isinstance(size, Poly):
            return size, size
        low: float = 0
        high: float = 0
        for monomial, coefficient in size.terms:
            bounds = [self._bounds[symbol] for symbol in monomial]
            if self._least_from_data:
                bounds = [(max(a, 1) if x.from_data else a, b) for x, (a, b) in zip(monomial, bounds, strict=True)]
            if len(bounds) > 1:
                natural = all(least >= 0 for least, _ in bounds)
                bounds = [(math.prod(least for least, _ in bounds), math.inf) if natural else _UNBOUNDED]
            ends = [_scaled(end, coefficient) for end in (bounds[0] if bounds else (1, 1))]
            low, high = _plus(low, min(ends)), _plus(high, max(ends))
        return low, high

    def _solve(self, zero: Poly) -> None:
        """Learn from `zero == 0`, by writing its newest symbol in terms of the others."""
        symbol = max(zero.symbols(), key=lambda symbol: (symbol.from_data, symbol.serial))
        terms = [(monomial, c) for monomial, c in zero.terms if symbol in monomial]
        if len(terms) == 1 and terms[0][0] == (symbol,):
            coefficient = terms[0][1]
            solution = exact_quotient(Poly.of(symbol) * coefficient - zero, coefficient)
            if solution is not None:
                self._substitute(symbol, solution)

    def _narrow(self, natural: Size) -> None:
        """Learn from `natural >= 0`, if it is linear in one symbol."""
        (monomial, scale), *rest = terms_of(natural)
        if len(monomial) != 1 or any(others for others, _ in rest):
            return
        offset, (low, high) = rest[0][1] if rest else 0, self._bounds[monomial[0]]
        low, high = (max(low, -(offset // scale)), high) if scale > 0 else (low, min(high, offset // -scale))
        self._bounds[monomial[0]] = (low, high)
        if low == high:
            self._substitute(monomial[0], int(low))

    def _substitute(self, symbol: Symbol, solution: Size) -> None:
        """Eliminate `symbol`. Whatever was computed from sizes that are now static, as `width // 2`, is static too."""
        self._solved[symbol] = solution
        for result, operands in self._operands.items():
            if result not in self._solved and all(isinstance(self.simplify(size), int) for size in operands):
                self._solved[result] = int(result.hint)


# Python ints may be too large for a float, so infinities are kept out of the arithmetic.


def _scaled(end: float, coefficient: int) -> float:
    return (end if coefficient > 0 else -end) if isinstance(end, float) else end * coefficient


def _plus(left: float, right: float) -> float:
    return left if isinstance(left, float) else right if isinstance(right, float) else left + right
