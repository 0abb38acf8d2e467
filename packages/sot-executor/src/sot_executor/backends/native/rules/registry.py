"""The tables of lowering rules and derivatives, and how a node's arguments reach one.

A rule takes a `Context`, and then a node's arguments by the names that `ops/FAMILY.py` gives them. Its annotations
are its contract: a call whose arguments are of other types is left to replay.

A formula has the same parameters, with the result's gradient `g` and the result `out` after
the context. It gives the gradient of each tensor argument, in any shape that the argument broadcasts to.
An op without a formula has the derivative of the primitives that its rule spells it in.
"""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar, cast

from sot_executor.backends.native.rules.context import Context, Float, Lowered, UnsupportedError, need
from sot_kernels import Dim, Value
from sot_kernels.autodiff import gradients


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Lowered]
    in_place: bool  # the result is the new contents of the first argument
    updates: bool = False  # the results are the new contents of each tensor that the op writes

    def apply(self, context: Context, arguments: Arguments, *leading: Value) -> Lowered:
        """`arguments` are those of a node. A formula also takes `g` and `out`."""
        annotations = _annotations(self.function)
        for name, arg in arguments.items():
            need(name not in ("out", "rest"), "it is given `out`, or more arguments than the op is known to take")
            if not _fits(arg, annotations.get(name, object)):
                shown = "a tensor" if isinstance(arg, Value) else "varying" if isinstance(arg, (Dim, Float)) else arg
                raise UnsupportedError(f"its `{name}` is {shown}, which the rule does not cover")
        return self.function(context, *leading, **arguments)


RULES: dict[str, Rule] = {}

_F = TypeVar("_F", bound=Callable[..., Lowered])


def lowers(*names: str, in_place: Sequence[str] = (), updates: Sequence[str] = ()) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        for name in (*names, *in_place, *updates):
            if name in RULES:
                raise ValueError(f"{name} has two rules")
            RULES[name] = Rule(function, name in in_place, name in updates)
        return function

    return register


Gradients: TypeAlias = Mapping[Any, Value]  # by argument; one that is None or a number is ignored
Arguments: TypeAlias = Mapping[str, object]  # by name; `keeps` also gets the result, as "out"


@dataclass(frozen=True)
class Derivative:
    formula: Rule | None
    # The names of the tensors that Paddle's own node keeps. It reads those when the backward pass runs, and
    # fails if they were overwritten. Any other tensor may change without harm.
    keeps: Callable[[Arguments], str]
    result: int = 0  # which one the formula is for
    # Given the names of the arguments whose gradients are wanted: whether Paddle's kernel departs from the derivative.
    faulty: Callable[[Arguments, Container[str]], bool] = field(default=lambda arguments, wanted: False)
    forgets: str = ""  # the argument that Paddle's kernel takes for ones, unless its gradient is wanted too
    saves: str = ""  # a primitive in its spelling whose results the forward pass keeps, as Paddle's does
    any_order: bool = False  # the higher derivatives are Paddle's too
    # Paddle's node for the gradient gives zeros, not None, to each kept tensor that the gradient does not depend on.
    fills_zeros: bool = False


DERIVATIVES: dict[str, Derivative] = {}

_G = TypeVar("_G", bound=Callable[..., Gradients])
_Keeps: TypeAlias = str | Callable[[Arguments], str]


def as_spelt(names: str, keeps: _Keeps = "", **facts: Any) -> None:
    _register(names, None, keeps, **facts)


def derives(names: str, keeps: _Keeps = "", **facts: Any) -> Callable[[_G], _G]:
    """`facts` are the other fields of `Derivative`."""

    def register(formula: _G) -> _G:
        _register(names, Rule(cast(Any, formula), in_place=False), keeps, **facts)
        return formula

    return register


def pulled_back(result: Value, g: Value, x: Value) -> Value:
    """The gradient of `x`, by the derivatives of the primitives between it and `result`."""
    (gradient,) = gradients(result, g, [x])
    assert gradient is not None
    return gradient


def _register(names: str, formula: Rule | None, keeps: _Keeps, **facts: Any) -> None:
    for name in names.split():
        if name in DERIVATIVES:
            raise ValueError(f"{name} has two derivatives")
        DERIVATIVES[name] = Derivative(formula, (lambda _: keeps) if isinstance(keeps, str) else keeps, **facts)


_annotations = functools.cache(typing.get_type_hints)


def _fits(arg: object, annotation: Any) -> bool:
    if annotation is object or type(arg) is annotation:
        return True
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(arg, member) for member in members)
    if origin is Sequence:
        return isinstance(arg, (list, tuple)) and all(_fits(item, members[0]) for item in arg)
    if origin is Literal:
        return any(type(arg) is type(member) and arg == member for member in members)
    return annotation is float and type(arg) is int
