"""Polynomials are exact, and what `Symbols` concludes holds wherever its guards do."""

import itertools
import operator

from hypothesis import given
from hypothesis import strategies as st

from sot_executor.capture.trace.data_sizes import DataSizes
from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Poly, Symbol
from sot_executor.graph.sizes import exact_quotient, hint, split_multiples
from sot_guards import Argument, Equals, first_failure

RING = [operator.add, operator.sub, operator.mul]
DIVISIONS = {operator.floordiv: Symbols.floordiv, operator.mod: Symbols.mod}
QUESTIONS = {operator.eq: Symbols.equal, operator.lt: Symbols.less}


def expressions(operators):
    """A tree whose leaves are ints, and the names of two variables."""
    leaves = st.sampled_from(["a", "b", "a", "b", -2, 0, 1, 2, 3])
    return st.recursive(leaves, lambda parts: st.tuples(st.sampled_from(operators), parts, parts), max_leaves=6)


def evaluate(tree, values, symbols=None):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    function, *operands = tree
    operands = [evaluate(operand, values, symbols) for operand in operands]
    method = (DIVISIONS | QUESTIONS).get(function)
    return method(symbols, *operands) if symbols and method else function(*operands)


def variables(a, b):
    return {"a": Poly.of(Symbol("a", a)), "b": Poly.of(Symbol("b", b))}


numbers = st.integers(-9, 9)


@given(expressions(RING), numbers, numbers)
def test_polynomials_compute_what_ints_do(tree, a, b):
    assert hint(evaluate(tree, variables(a, b))) == evaluate(tree, {"a": a, "b": b})


@given(expressions(RING), expressions(RING), expressions(RING))
def test_equal_polynomials_have_one_form(first, second, third):
    names = variables(2, 3)
    p, q, r = (evaluate(tree, names) for tree in (first, second, third))
    assert p * (q + r) == r * p + q * p
    assert (p + q) - q == p


@given(expressions(RING), expressions(RING), st.integers(1, 4))
def test_quotients_multiply_back(first, second, divisor):
    names = variables(2, 3)
    p, q = evaluate(first, names), evaluate(second, names)
    for dividend in (p, p * q):
        quotient = exact_quotient(dividend, q)
        assert quotient is None or quotient * q == dividend
    whole, rest = split_multiples(p, divisor)
    assert whole * divisor + rest == p


arithmetic = expressions([*RING, *DIVISIONS])
programs = st.lists(st.tuples(st.sampled_from([*QUESTIONS, operator.sub]), arithmetic, arithmetic), max_size=4)


def outcome(program, a, b):
    try:
        return [evaluate(tree, {"a": a, "b": b}) for tree in program]
    except ZeroDivisionError:
        return None


@given(programs, st.integers(0, 5), st.integers(-3, 5))
def test_answers_hold_wherever_the_guards_do(program, a, b):
    if outcome(program, a, b) is None:
        return
    guards = []
    symbols = Symbols(guards.append, {}, True, DataSizes([], guards.append, {}, bool))
    names = {"a": Poly.of(symbols.symbol(Argument(0), a, least=0)), "b": Poly.of(symbols.symbol(Argument(1), b))}
    answers = [evaluate(tree, names, symbols) for tree in program]
    assert first_failure(guards, None, (a, b)) is None
    for values in itertools.product(range(6), range(-3, 6)):
        if first_failure(guards, None, values) is None:
            expected = outcome(program, *values)
            assert expected is not None
            for answer, wanted in zip(answers, expected):
                if isinstance(answer, Poly):
                    assert first_failure([Equals(symbols.source_of_size(answer), wanted)], None, values) is None
                else:
                    assert answer == wanted
