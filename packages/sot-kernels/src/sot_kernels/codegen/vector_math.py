"""Transcendental functions on whole vectors, accurate to a few units in the last place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from sot_kernels.codegen.emitter import Reg, Variable, joined
from sot_kernels.target import Target


class _Format(NamedTuple):
    integer: str
    mantissa_bits: int
    bias: int
    exp_range: tuple[float, float]  # beyond it, exp is 0 or infinite
    exp_terms: int
    log_terms: int
    sine_terms: int
    atan_terms: int
    ln2: tuple[float, float]  # the first part is short, so that its product with an exponent is exact


_FORMATS = {
    "float": _Format("i32", 23, 127, (-104.0, 89.0), 7, 5, 5, 9, (355 / 512, math.log(2) - 355 / 512)),
    "double": _Format("i64", 52, 1023, (-746.0, 710.0), 13, 11, 9, 20, (0.6931471803691238, 1.9082149292705877e-10)),
}

_SHORT_EXP = 1.0, 0.999999707, 0.499991495, 0.166676362, 0.0418979307, 0.00829031482  # a minimax fit, within 1e-7
_LARGEST_ANGLE = 1e6
# The first two parts have 33 bits, so their products with a count of quarter turns are exact.
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)


class _OddRational(NamedTuple):
    """`x * p(x^2) / q(x^2)`: a minimax fit, with a relative error near 2e-8, of a function that levels off at 1."""

    limit: float  # from here on the result is exactly 1
    p: Sequence[float]
    q: Sequence[float]


_TANH = _OddRational(
    7.9053111,  # as in Eigen, so that `1 - tanh(x)` is 0 for the same inputs
    (1.0, 0.1338398049, 0.003498996344, 2.066126706e-05, 1.341982832e-08),
    (1.0, 0.4671730198, 0.02589020739, 0.0003291038814, 7.804731958e-07),
)
_ERF = _OddRational(
    4.1,
    (1.128379167, 0.1891604108, 0.05260181412, 0.003716577118, 0.0002845642438, 2.070410455e-06),
    (1.0, 0.500972019, 0.113610116, 0.01487105053, 0.001152060601, 3.828442422e-05),
)
_ROUGH_ERF_LIMIT = 2.5
_ROUGH_ERF = (1.126075, -0.364894628, 0.0968597916, -0.0165603518, 0.00159094023, -6.43396184e-05)


def exp(target: Target, x: Reg) -> Reg:
    power, fraction = _exp_parts(_clamped(x, *_FORMATS[x.kind].exp_range))
    return _scaled(target, fraction + 1, power)


def exp_of_logit(target: Target, x: Reg) -> Reg:
    """For a `float32` from -64 to 0. Its error grows with the distance from 0, where the result matters less."""
    rounder = 1.5 * 2.0**23
    power = x.intrinsic("fmuladd", math.log2(math.e), rounder) - rounder
    return _scaled(target, _polynomial(power.intrinsic("fmuladd", -math.log(2), x), _SHORT_EXP), power)


def expm1(target: Target, x: Reg) -> Reg:
    power, fraction = _exp_parts(_clamped(x, -50, _FORMATS[x.kind].exp_range[1]))
    half_scale = _scaled(target, x.fn.reg(0.5, x.kind).splat(x.lanes), power)  # the whole scale could overflow
    result = half_scale.intrinsic("fmuladd", fraction, half_scale - 0.5) * 2
    return (x.intrinsic("fabs") < 1e-18).select(x, result)


def log(_: Target, x: Reg) -> Reg:
    form = _FORMATS[x.kind]
    is_tiny = x < 2.0 ** (1 - form.bias)
    bits = is_tiny.select(x * 2.0**64, x).convert("bitcast", form.integer)
    # x = m * 2**e with m between sqrt(1/2) and sqrt(2), and log(m) = 2 * atanh((m - 1) / (m + 1)).
    e = (bits - x.fn.reg(math.sqrt(0.5), x.kind).convert("bitcast", form.integer)) >> form.mantissa_bits
    m = (bits - (e << form.mantissa_bits)).convert("bitcast", x.kind)
    power = is_tiny.select(e - 64, e).convert("trunc", "i32").convert("sitofp", x.kind)
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(form.log_terms)])
    result = power.intrinsic("fmuladd", form.ln2[0], power.intrinsic("fmuladd", form.ln2[1], series))
    return (x > 0).select((x < math.inf).select(result, x), x.eq(0).select(x.fn.reg(-math.inf, x.kind), math.nan))


def log1p(target: Target, x: Reg) -> Reg:
    rounded = x + 1  # the quotient below undoes this rounding
    return (rounded.eq(1) | x.eq(math.inf)).select(x, log(target, rounded) * (x / (rounded - 1)))


def tanh(target: Target, x: Reg) -> Reg:
    if x.kind == "float":
        return _saturating(x, _TANH)
    grown = expm1(target, _clamped(x, -20, 20).intrinsic("fabs") * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def erf(target: Target, x: Reg) -> Reg:
    if x.kind == "float":
        return _clamped(_saturating(x, _ERF), -1, 1)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(19)]
    far = _clamped(x.intrinsic("fabs"), 1, 6)
    tail = exp(target, -(far * far)) * _polynomial(((far - 3) / (far + 3) + 1 / 12) * 2.4, _scaled_erfc())
    return (x.intrinsic("fabs") < 1).select(x * _polynomial(x * x, series), (1 - tail).intrinsic("copysign", x))


def rough_erf(_: Target, x: Reg) -> Reg:
    """Within 5e-4, and exactly 1 or -1 far out, in half the instructions."""
    x = _clamped(x, -_ROUGH_ERF_LIMIT, _ROUGH_ERF_LIMIT)
    return _clamped(x * _polynomial(x * x, _ROUGH_ERF), -1, 1)


def power(target: Target, x: Reg, y: Reg) -> Reg:
    """C's `pow`. A `float32` goes through the logarithm of a double, whose error its exponent cannot magnify enough."""
    if x.kind == "double":
        return by_lane("pow", x, y)
    x, y = x.fn.matched(x, y)
    size = x.intrinsic("fabs")
    exponent = log(target, size.convert("fpext", "double")) * y.convert("fpext", "double")
    result = (size.eq(1) & y.eq(y)).select(1, exp(target, exponent).convert("fptrunc", "float"))
    is_whole, half = y.intrinsic("trunc").eq(y), y * 0.5
    result = (is_whole & half.intrinsic("trunc").ne(half)).select(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return (x.eq(1) | y.eq(0)).select(1, result)


def atan(_: Target, x: Reg) -> Reg:
    """The angle is measured from the nearest multiple of an eighth of a turn, where the series is short."""
    size = x.intrinsic("fabs")
    is_middle, is_steep = size > math.sqrt(2) - 1, size > math.sqrt(2) + 1
    rest = is_steep.select(-1, is_middle.select(size - 1, size)) / is_steep.select(size, is_middle.select(size + 1, 1))
    start = is_steep.select(math.pi / 2, is_middle.select(x.fn.reg(math.pi / 4, x.kind), 0))
    series = [(-1) ** k / (2 * k + 1) for k in range(_FORMATS[x.kind].atan_terms)]
    return rest.intrinsic("fmuladd", _polynomial(rest * rest, series), start).intrinsic("copysign", x)


def sin(_: Target, x: Reg) -> Reg:
    return _patched(x, "sin", x.eq(0).select(x, _sine(x, quarter_turns=0)))


def cos(_: Target, x: Reg) -> Reg:
    return _patched(x, "cos", _sine(x, quarter_turns=1))


def by_lane(name: str, *operands: Reg) -> Reg:
    """A function of the C library."""
    operands = tuple(operands[0].fn.matched(*operands))
    fn, kind, lanes = operands[0].fn, operands[0].kind, operands[0].lanes
    vectors = max(len(operand.names) for operand in operands)
    arrays = [fn.stack(kind, vectors * lanes) for _ in operands]
    places = [joined([array.at(vector * lanes, kind) for vector in range(vectors)]) for array in arrays]
    for place, operand in zip(places, operands, strict=True):
        place.store(operand)
    with fn.loop(vectors * lanes) as lane:
        arguments = [array.at(lane, kind).load(kind) for array in arrays]
        arrays[0].at(lane, kind).store(fn.call(name + ("f" if kind == "float" else ""), kind, *arguments))
    return places[0].load(kind, lanes)


@functools.cache
def _scaled_erfc() -> list[float]:
    """`erfc(x) * exp(x * x)` from 1 to 6, as a polynomial in the variable that `erf` maps onto -1 to 1."""

    def function(t: float) -> float:
        ratio = t / 2.4 - 1 / 12
        x = 3 * (1 + ratio) / (1 - ratio)
        return math.erfc(x) * math.exp(x * x)

    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(function), 18)))


def _sine(x: Reg, quarter_turns: int) -> Reg:
    """`sin(x + quarter_turns * pi / 2)`, for `x` up to `_LARGEST_ANGLE`."""
    form, rest = _FORMATS[x.kind], x.convert("fpext", "double")
    rounded = rest.intrinsic("fmuladd", 2 / math.pi, 1.5 * 2.0**52)
    for part in _HALF_PI:
        rest = (rounded - 1.5 * 2.0**52).intrinsic("fmuladd", -part, rest)
    quadrant = rounded.convert("bitcast", "i64").convert("trunc", form.integer) + quarter_turns
    rest = rest.convert("fptrunc", x.kind)
    even, odd = ([(-1) ** k / math.factorial(2 * k + n) for k in range(form.sine_terms)] for n in (0, 1))
    magnitude = (quadrant & 1).ne(0).select(_polynomial(rest * rest, even), rest * _polynomial(rest * rest, odd))
    return (quadrant & 2).ne(0).select(-magnitude, magnitude)


def _patched(x: Reg, name: str, result: Reg) -> Reg:
    """Huge angles are rare, and need hundreds of digits of pi: leave those lanes to the C library."""
    fn, is_huge = x.fn, x.intrinsic("fabs") > _LARGEST_ANGLE
    results, any_lane = [Variable(part) for part in result.parts()], functools.reduce(operator.or_, is_huge.parts())
    with fn.when(any_lane if x.lanes == 1 else fn.call(f"llvm.vector.reduce.or.{any_lane.suffix}", "i1", any_lane)):
        for variable, part in zip(results, is_huge.select(by_lane(name, x), result).parts(), strict=True):
            variable.set(part)
    return joined([variable.get() for variable in results])


def _clamped(x: Reg, low: float, high: float) -> Reg:
    x = (x < low).select(low, x)  # in this form each is one instruction, and NaN passes through
    return (x > high).select(high, x)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.fn.reg(coefficients[-1], x.kind)
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _saturating(x: Reg, fit: _OddRational) -> Reg:
    square, one = x * x, x.fn.reg(1.0, x.kind).splat(x.lanes).intrinsic("copysign", x)
    return (x.intrinsic("fabs") >= fit.limit).select(one, x * _polynomial(square, fit.p) / _polynomial(square, fit.q))


def _exp_parts(x: Reg) -> tuple[Reg, Reg]:
    """A whole `n` and a small `f` such that `exp(x) = 2**n * (1 + f)`."""
    form = _FORMATS[x.kind]
    rounder = 1.5 * 2.0**form.mantissa_bits  # a sum with this has no bits below the point
    power = x.intrinsic("fmuladd", math.log2(math.e), rounder) - rounder
    rest = power.intrinsic("fmuladd", -form.ln2[1], power.intrinsic("fmuladd", -form.ln2[0], x))
    return power, rest * _polynomial(rest, [1 / math.factorial(k + 1) for k in range(form.exp_terms)])


def _scaled(target: Target, x: Reg, power: Reg) -> Reg:
    """`x * 2**power`, with overflow and gradual underflow."""
    fn, form = x.fn, _FORMATS[x.kind]
    if target.vector_bytes == 64 and (x.kind, x.lanes) in (("float", 16), ("double", 8)):
        name = f"llvm.x86.avx512.mask.scalef.p{'s' if x.kind == 'float' else 'd'}.512"
        every_lane, current_rounding = fn.reg(-1, f"i{x.lanes}"), fn.reg(4, "i32")
        return fn.call(name, x.kind, x, power, x, every_lane, current_rounding, lanes=x.lanes)
    rounder = fn.reg(1.5 * 2.0**form.mantissa_bits, x.kind)
    whole = (power + rounder).convert("bitcast", form.integer) - rounder.convert("bitcast", form.integer)
    half = whole >> 1
    for part in (half, whole - half):  # two factors, since one may be outside the range of exponents
        x = x * ((part + form.bias) << form.mantissa_bits).convert("bitcast", x.kind)
    return x


def newton_sqrt(target: Target, x: Reg) -> Reg:
    estimate = joined([_inverse_root(target, part) for part in x.parts()])
    return x * (estimate * (x * -0.5 * (estimate * estimate) + 1.5))


def _inverse_root(target: Target, x: Reg) -> Reg:
    """SSE's and AVX's estimates have the same bits. AVX-512's has others, so its vectors are halved."""
    if not target.is_x86 or x.kind != "float":
        return x.fn.reg(1, x.kind) / x.intrinsic("sqrt")
    lanes, name = (8, "avx.rsqrt.ps.256") if target.vector_bytes > 16 else (4, "sse.rsqrt.ps")
    if x.lanes == lanes:
        return x.fn.call(f"llvm.x86.{name}", x.kind, x, lanes=lanes)
    if x.lanes == 1:
        return _inverse_root(target, x.splat(lanes)).lane(0)
    if x.lanes < lanes:
        return _inverse_root(target, x.shuffled([lane % x.lanes for lane in range(lanes)])).shuffled(range(x.lanes))
    half = x.lanes // 2
    low, high = (_inverse_root(target, x.shuffled(range(start, start + half))) for start in (0, half))
    return low.shuffled(range(x.lanes), high)
