"""Where Eigen's vector code, which most of Paddle's CPU kernels use, departs from the C library.

Eigen works through a flattened tensor one packet (SIMD register) at a time, and calls the C library for the few
elements that are left over. So a result can depend on the element's position.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import paddle

from sot_kernels import Dim, Value, ops

_EXP_FLOOR = {"float32": -88.723, "float64": -709.784}
_AVX_BYTES = 32


@cache
def _packet_bytes() -> int:
    """In this build of Paddle. Only in a packet does `exp` stay above 0."""
    powers = paddle.to_tensor([-math.inf] * 31, "float32", "cpu").exp().numpy()
    return powers.itemsize * (32 - int(np.count_nonzero(powers)))


def has_avx() -> bool:
    return _packet_bytes() >= _AVX_BYTES


def in_packet(x: Value) -> Value:
    """Which elements the vector code computes. For the usual sizes this is a constant, and costs nothing."""
    lanes, size = _packet_bytes() // np.dtype(x.dtype).itemsize, x.size
    factors = [scale for _, scale in size.terms] if isinstance(size, Dim) else [size]
    if all(factor % lanes == 0 for factor in factors):
        return ops.const(True, "bool")
    if isinstance(size, int) and size < lanes:
        return ops.const(False, "bool")
    return ops.reshape(ops.iota(size), x.shape) < (ops.as_value(size, "int64") & -lanes)


def exp(x: Value) -> Value:
    """It never underflows to 0, so its logarithm is finite."""
    floor = _EXP_FLOOR[x.dtype]
    return ops.apply("exp", ops.where(in_packet(x) & (x < floor), floor, x))


def negative(x: Value) -> Value:
    """It subtracts from 0, and so never gives -0.0."""
    return ops.where(in_packet(x), 0 - x, -x)


def sqrt(x: Value) -> Value:
    """It refines an estimate, so a square's root may be inexact. Infinity gives NaN, and a subnormal 0 or infinity.

    The last bits matter: a batch norm's factor has the same error at every pixel, which later layers magnify.
    """
    if not _estimates_roots(x):
        return ops.apply("sqrt", x)
    estimated = ops.where((x >= 0) & _is_subnormal(x), 0, ops.apply("newton_sqrt", x))
    return ops.where(in_packet(x), estimated, ops.apply("sqrt", x))


def rsqrt(x: Value) -> Value:
    """It takes a subnormal for 0."""
    return 1 / ops.apply("sqrt", ops.where(in_packet(x) & _is_subnormal(x), x * 0, x) if _estimates_roots(x) else x)


def odd_power(x: Value, power: Value) -> Value:
    """Given the C library's `power` of `x`. Eigen loses the sign of a zero, and that of an infinite base."""
    return ops.where(in_packet(x), ops.where(ops.equal(x, 0) | ops.equal(x, -math.inf), abs(power), power + 0), power)


def _estimates_roots(x: Value) -> bool:
    return x.dtype == "float32" and has_avx()


def _is_subnormal(x: Value) -> Value:
    return abs(x) < float(np.finfo(x.dtype).tiny)
