"""Python's arithmetic on sizes, as ops of a program. An int is a scalar of type int64, and a float one of float64."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from sot_executor.backends.pir.static_mode import Value, ops
from sot_executor.backends.pir.static_program import dtype_of
from sot_executor.base.errors import ExportError
from sot_executor.graph import FunctionGraph, Input, Poly, Symbol, Var
from sot_guards import Argument, Call, Constant, Dimension, Source

Function = Callable[..., Value]


def mentions_size(source: Source) -> bool:
    return isinstance(source, Dimension) or (isinstance(source, Call) and any(map(mentions_size, source.args)))


class Values(dict[Input, Value]):
    """The program's value for each name in a graph. Those that follow from sizes are computed when first needed."""

    def __init__(self, graph: FunctionGraph, sources: Sequence[Source], arguments: Mapping[int, Value]) -> None:
        self._sources, self._arguments = dict(zip(graph.inputs, sources, strict=True)), arguments
        self._axes: dict[Source, tuple[Var, int]] = {}  # the first axis that has a symbol as its size
        symbols = {Poly.of(name): source for name, source in self._sources.items() if isinstance(name, Symbol)}
        for var in (var for node in graph.nodes for var in node.results()):
            for axis, size in enumerate(var.shape):
                if size in symbols and not isinstance(symbols[size], Dimension):
                    self._axes.setdefault(symbols[size], (var, axis))

    def __missing__(self, name: Input) -> Value:
        self[name] = self._evaluate(self._sources[name]).astype(dtype_of(name))
        return self[name]

    def _evaluate(self, source: Source) -> Any:
        if source in self._axes and self._axes[source][0] in self:  # an op has computed it, in its own way
            return _size(self[self._axes[source][0]], self._axes[source][1])
        match source:
            case Dimension(Argument(index), axis):
                return _size(self._arguments[index], axis)
            case Constant(int() | float() as number):
                return paddle.full([], number, "int64" if isinstance(number, int) else "float64")
            case Constant(option):
                return option
            case Call(function, args) if found := _FUNCTIONS.get(getattr(function, "__name__", "").strip("_")):
                return found(*map(self._evaluate, args))
        raise ExportError(f"cannot export: a program cannot compute {source} from the sizes that vary")


def _size(x: Value, axis: int) -> Value:
    return _int(paddle.shape(x))[axis]


def _float(x: Value) -> Value:
    return x.astype("float64")


def _int(x: Value) -> Value:
    return x.astype("int64")


def _promoting(function: Function) -> Function:
    return lambda *args: function(*(map(_float, args) if any(map(paddle.is_floating_point, args)) else args))


def _on_floats(function: Function) -> Function:
    return lambda *args: function(*map(_float, args))


def _rounding(function: Function) -> Function:
    return lambda x: _int(function(_float(x)))


def _reflected(function: Function) -> Function:
    return lambda x, y: function(y, x)


def _pow(x: Value, y: Value) -> Value:
    """A float, as the power of two ints is if the exponent is negative. A symbol's type turns it back into an int."""
    return ops.elementwise_pow(_float(x), _float(y))


def _array(x: Value, dtype: Any = None) -> Value:
    x = x.astype(np.dtype(dtype).name) if dtype else x
    return _float(x) if paddle.is_floating_point(x) else _int(x)


def _extreme(pairwise: Function, whole: Function) -> Function:
    return _promoting(lambda *args: whole(*args) if len(args) == 1 else functools.reduce(pairwise, args))


def _log(x: Value, base: Value | None = None) -> Value:
    return ops.log(x) if base is None else ops.log(x) / ops.log(base)


_BINARY: dict[str, Function] = {
    **{name: _promoting(getattr(operator, name)) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "truediv": _on_floats(operator.truediv),
    "pow": _pow,
    "lshift": lambda x, y: x * _int(_pow(paddle.full_like(y, 2), y)),
    "rshift": lambda x, y: x // _int(_pow(paddle.full_like(y, 2), y)),
    **{name: getattr(paddle, f"bitwise_{name}") for name in ("and", "or", "xor")},
}
# By name, which `operator`, `math`, NumPy and the methods of numbers share.
_FUNCTIONS: dict[str, Function] = {
    **_BINARY,
    **{f"r{name}": _reflected(function) for name, function in _BINARY.items()},
    **{name: _on_floats(getattr(paddle, name)) for name in "sqrt exp log2 log10 log1p sin cos tan tanh hypot".split()},
    **{name: _rounding(getattr(paddle, name)) for name in ("floor", "ceil", "trunc", "round")},
    **dict.fromkeys(("int", "index", "int32", "int64"), _int),
    **dict.fromkeys(("float", "float64"), _float),
    "float32": lambda x: _float(x.astype("float32")),
    **dict.fromkeys(("build_list", "build_tuple"), _promoting(lambda *items: paddle.stack(items))),
    **dict.fromkeys(("array", "asarray", "astype", "Size"), _array),
    **{name: getattr(paddle, name) for name in ("abs", "sum", "prod")},
    "getitem": lambda x, index: ops.gather(x, index, 0),
    "min": _extreme(paddle.minimum, paddle.min),
    "max": _extreme(paddle.maximum, paddle.max),
    "neg": operator.neg,
    "pos": lambda x: x,
    "fabs": _on_floats(paddle.abs),
    "isqrt": _rounding(paddle.sqrt),
    "log": _on_floats(_log),
}
