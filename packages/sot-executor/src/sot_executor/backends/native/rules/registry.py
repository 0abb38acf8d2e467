"""The tables of lowering rules and derivatives, and how a node's arguments reach one.

A rule is a function with the op's own signature, after a `Context`. Its annotations are its contract: a call
that does not bind, or whose arguments are of other types, is left to replay.

A formula has the signature of the op's lowering rule, with the result's gradient `g` and the result `out` after
the context. It gives the gradient of each tensor argument, in any shape that the argument broadcasts to.
An op without a formula has the derivative of the primitives that its rule spells it in.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar, cast

from sot_executor.backends.native.rules.context import Context, Lowered, UnsupportedError, need
from sot_kernels import Value
from sot_kernels.autodiff import gradients


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Lowered]
    in_place: bool  # the result is the new contents of the first argument
    updates: bool = False  # the results are the new contents of each tensor that the op writes

    def __call__(self, context: Context, args: Sequence[object], kwargs: Mapping[str, object]) -> Lowered:
        bound = self.bind(context, args, kwargs)
        return self.function(*bound.args, **bound.kwargs)

    def apply(self, context: Context, arguments: Arguments, *leading: Value) -> Lowered:
        """`arguments` are those of a node. A formula also takes `g` and `out`."""
        need("out" not in arguments and "rest" not in arguments, "it is given `out`, or arguments that are not known")
        parameters = [*_contract(self.function)[0].parameters.values()][1 + len(leading) :]
        if arguments.keys() <= {parameter.name for parameter in parameters}:
            return self(context, (*leading, *(arguments.get(p.name, p.default) for p in parameters)), {})
        return self(context, (*leading, *arguments.values()), {})

    def bind(self, context: Context, args: Sequence[object], kwargs: Mapping[str, object]) -> inspect.BoundArguments:
        signature, annotations = _contract(self.function)
        given = {name: arg for name, arg in kwargs.items() if name != "name" and (name != "out" or arg is not None)}
        if len(args) == len(signature.parameters) and args[-1] is None:  # layers pass `name` by position
            args = args[:-1]
        try:
            bound = signature.bind(context, *args, **given)
        except TypeError as error:
            raise UnsupportedError from error
        need(all(_fits(arg, annotations[name]) for name, arg in bound.arguments.items()))
        return bound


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
Arguments: TypeAlias = Mapping[str, object]  # by their names in the lowering rule, and the result as "out"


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
    any_order: bool = False  # the higher derivatives are Paddle's too
    # Paddle's node for the gradient gives zeros, not None, to each kept tensor that the gradient does not depend on.
    fills_zeros: bool = False


DERIVATIVES: dict[str, Derivative] = {}
OWN_RULES: dict[str, Rule] = {}  # lowering rules for ops that write and also give a result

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


@functools.cache
def _contract(function: Callable[..., Lowered]) -> tuple[inspect.Signature, dict[str, Any]]:
    return inspect.signature(function), typing.get_type_hints(function)


def _fits(arg: object, annotation: Any) -> bool:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(arg, member) for member in members)
    if origin is Sequence:
        return isinstance(arg, (list, tuple)) and all(_fits(item, members[0]) for item in arg)
    if origin is Literal:
        return any(type(arg) is type(member) and arg == member for member in members)
    return annotation is object or type(arg) is annotation or (annotation is float and type(arg) is int)
