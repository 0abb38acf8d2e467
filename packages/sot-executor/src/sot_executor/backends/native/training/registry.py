"""The table of derivatives, and how a node's arguments reach one.

A formula has the signature of the op's lowering rule, with the result's gradient `g` and the result `out` after
the context. It gives the gradient of each tensor argument, in any shape that the argument broadcasts to.
An op without a formula has the derivative of the primitives that its rule spells it in.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

from sot_executor.backends.native.rules.registry import Rule
from sot_kernels import Value
from sot_kernels.autodiff import gradients

Gradients: TypeAlias = Mapping[Any, Value]  # by argument; one that is None or a number is ignored
Arguments: TypeAlias = Mapping[str, object]  # by their names in the lowering rule, and the result as "out"


@dataclass(frozen=True)
class Derivative:
    # The names of the tensors that Paddle's own node keeps. It reads those when the backward pass runs, and
    # fails if they were overwritten. Any other tensor may change without harm.
    keeps: Callable[[Arguments], str]
    formula: Rule | None
    result: int  # which one the formula is for


DERIVATIVES: dict[str, Derivative] = {}
OWN_RULES: dict[str, Rule] = {}  # lowering rules for ops that write and also give a result

_F = TypeVar("_F", bound=Callable[..., Gradients])
_Keeps: TypeAlias = str | Callable[[Arguments], str]


def as_spelt(names: str, keeps: _Keeps = "") -> None:
    _register(names, keeps, None, 0)


def derives(names: str, keeps: _Keeps = "", result: int = 0) -> Callable[[_F], _F]:
    def register(formula: _F) -> _F:
        _register(names, keeps, Rule(cast(Any, formula), in_place=False), result)
        return formula

    return register


def pulled_back(result: Value, g: Value, x: Value) -> Value:
    """The gradient of `x`, by the derivatives of the primitives between it and `result`."""
    (gradient,) = gradients(result, g, [x])
    assert gradient is not None
    return gradient


def _register(names: str, keeps: _Keeps, formula: Rule | None, result: int) -> None:
    for name in names.split():
        if name in DERIVATIVES:
            raise ValueError(f"{name} has two derivatives")
        DERIVATIVES[name] = Derivative((lambda _: keeps) if isinstance(keeps, str) else keeps, formula, result)
