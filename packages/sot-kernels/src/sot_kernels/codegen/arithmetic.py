"""The elementwise primitives as LLVM instructions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sot_kernels.codegen import vector_math
from sot_kernels.codegen.emitter import BITS, Reg
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.target import Target

IN_MEMORY = {name: f"i{8 * dtype.itemsize}" for name, dtype in DTYPES.items()} | {
    "float32": "float",
    "float64": "double",
}
IN_REGISTERS = IN_MEMORY | {"bool": "i1"}

_UNSIGNED = frozenset({"bool", "uint8"})


def _divide(a: Reg, b: Reg) -> Reg:
    return a / b if a.is_float else b.eq(-1).select(-a, a / _harmless(b))


def _fmod(a: Reg, b: Reg) -> Reg:
    return vector_math.by_lane("fmod", a, b) if a.is_float else a % _harmless(b)


def _harmless(divisor: Reg) -> Reg:
    """Dividing by 0 traps, and so does dividing the least integer by -1."""
    return (divisor.eq(0) | divisor.eq(-1)).select(1, divisor)


def _extreme(beats: Callable[[Reg, Reg], Reg], a: Reg, b: Reg) -> Reg:
    best = beats(a, b).select(a, b)
    return a.ne(a).select(a, best) if a.is_float else best


_INSTRUCTIONS: dict[str, Callable[..., Reg]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "fmod": _fmod,
    "max": partial(_extreme, operator.gt),
    "min": partial(_extreme, operator.lt),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << (b & BITS[a.kind] - 1),
    "shr": lambda a, b: a >> (b & BITS[a.kind] - 1),
    "not": operator.invert,
    "eq": Reg.eq,
    "ne": Reg.ne,
    "lt": operator.lt,
    "le": operator.le,
    "neg": operator.neg,
    "abs": lambda x: x.intrinsic("fabs") if x.is_float else (x < 0).select(-x, x),
    "select": Reg.select,
    **{name: partial(Reg.intrinsic, name=name) for name in ("floor", "ceil", "trunc", "rint", "sqrt")},
}
_FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "tanh": vector_math.tanh,
    "erf": vector_math.erf,
    "rough_erf": vector_math.rough_erf,  # no primitive: a schedule puts it in
    "newton_sqrt": vector_math.newton_sqrt,
    "pow": vector_math.power,
    "atan": vector_math.atan,
    "sin": vector_math.sin,
    "cos": vector_math.cos,
}
_SIGN_MATTERS = frozenset({"div", "fmod", "max", "min", "lt", "le"})


def compute(target: Target, op: str, source: str, result: str, operands: Sequence[Reg]) -> Reg:
    """`source` and `result` are the dtypes of the first operand and of the result."""
    if op == "cast":
        return _cast(target, operands[0], source, result)
    if op == "bitcast":
        return operands[0].convert("bitcast", IN_REGISTERS[result])
    if op in _FUNCTIONS:
        return _FUNCTIONS[op](target, *operands)
    if source in _UNSIGNED and op in _SIGN_MATTERS:
        wide = _INSTRUCTIONS[op](*(x.convert("zext", "i16") for x in operands))
        return wide.convert("trunc", IN_REGISTERS[result])
    return _INSTRUCTIONS[op](*operands)


def identity_of(combine: str, dtype: str) -> float:
    if combine not in ("max", "min"):
        return {"add": 0, "or": 0, "mul": 1, "and": -1}[combine]
    limits = (-math.inf, math.inf) if DTYPES[dtype].kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[combine == "min"]


def _cast(target: Target, x: Reg, source: str, result: str) -> Reg:
    kind = IN_REGISTERS[result]
    widens = BITS[kind] > BITS[x.kind]
    if result == "bool":
        return x.ne(0)
    if DTYPES[result].kind == "f":
        if x.is_float:
            return x.convert("fpext" if widens else "fptrunc", kind)
        return x.convert("uitofp" if source in _UNSIGNED else "sitofp", kind)
    if x.is_float:
        return _truncated(target, x, "i64" if kind == "i64" else "i32").convert("trunc", kind)
    return x.convert("trunc" if not widens else "zext" if source in _UNSIGNED else "sext", kind)


def _truncated(target: Target, x: Reg, kind: str) -> Reg:
    """LLVM leaves a float that does not fit undefined. Give what C code gives on this processor."""
    if not target.is_x86:
        suffix = x.fn.reg(0, kind).splat(x.lanes).suffix
        return x.fn.call(f"llvm.fptosi.sat.{suffix}.{x.suffix}", kind, x, lanes=x.lanes)
    limit = 1 << BITS[kind] - 1
    return (x.intrinsic("fabs") < float(limit)).select(x.convert("fptosi", kind), -limit)
