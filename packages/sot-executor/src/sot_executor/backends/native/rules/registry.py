"""The table of lowering rules, and how a node's arguments reach one.

A rule is a function with the op's own signature, after a `Context`. Its annotations are its contract: a call
that does not bind, or whose arguments are of other types, is left to replay.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import paddle

from sot_kernels import Dim, Size, Value, dim, ops

PADDLE_3_2 = paddle.version.full_version.startswith("3.2.")


class UnsupportedError(Exception):
    """This node is left to replay."""


@dataclass(frozen=True)
class Float:
    """A Python float that is an input of the graph."""

    value: Value


@dataclass(frozen=True)
class View:
    """A result that shares the storage of the first argument."""

    read: Callable[[Value], Value]
    write: Callable[[Value, Value], Value] | None = None  # (argument, new contents of the view) to new argument
    keeps_order: bool = False  # it is dense if the argument is
    may_copy: bool = False  # Paddle copies instead, unless the argument's strides allow a view


Number: TypeAlias = bool | int | float | Dim | Float
Ints: TypeAlias = Sequence[int]
Lowered: TypeAlias = Value | View | Sequence[Value] | Sequence[View]


@dataclass
class Context:
    """What a rule knows about its node, and what it asks to have checked at run time."""

    dtype: str  # of the first result
    shape: tuple[Size, ...]
    hint: Callable[[Size], int]  # a size's value when the graph was traced
    checks: list[Value] = field(default_factory=list)
    nonnegative: list[Dim] = field(default_factory=list)

    def at_most(self, small: Size, large: Size) -> bool:
        """The answer as traced. A call for which it differs runs through replay."""
        slack = large - small
        holds = self.hint(slack) >= 0
        if isinstance(slack, Dim):
            self.nonnegative.append(typing.cast(Dim, slack if holds else -1 - slack))
        return holds

    def scalar(self, number: Number, dtype: str) -> Value:
        """A Python number in a tensor's dtype. Paddle passes numbers as doubles, so integers must be exact as one."""
        if isinstance(number, Dim):
            self._keep_exact(number)
        if np.dtype(dtype).kind == "f":
            if isinstance(number, Float):
                return ops.cast(number.value, dtype)
            need(not isinstance(number, int) or abs(number) < 2**63)
            return ops.as_value(number if isinstance(number, Dim) else float(number), dtype)
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if isinstance(number, (float, Float)):
            raise UnsupportedError
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        need(self.at_most(max(low, -(2**53)), number) and self.at_most(number, min(high, 2**53)))
        return ops.as_value(number, dtype)

    def _keep_exact(self, number: Dim) -> None:
        """Python's ints never overflow, so bound each name in a polynomial until an int64 cannot either."""
        degree = max(len(names) for names, _ in number.terms)
        limit = int((2**62 // sum(abs(scale) for _, scale in number.terms)) ** (1 / degree))
        for name in sorted({name for names, _ in number.terms for name in names}):
            need(self.at_most(-limit, dim(name)) and self.at_most(dim(name), limit))

    def setting(self, number: Number) -> Value:
        """An attribute that is a C float in Paddle 3.2, and a double since."""
        return self.single(number) if PADDLE_3_2 else self.scalar(number, self.dtype)

    def single(self, number: Number) -> Value:
        """An attribute that Paddle keeps as a C float, even for float64 tensors."""
        return ops.cast(self.scalar(number, "float32"), self.dtype)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Lowered]
    in_place: bool  # the result is the new contents of the first argument
    updates: bool = False  # the results are the new contents of each tensor that the op writes

    def __call__(self, context: Context, args: Sequence[object], kwargs: Mapping[str, object]) -> Lowered:
        bound = self.bind(context, args, kwargs)
        return self.function(*bound.args, **bound.kwargs)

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


def need(condition: bool) -> None:
    if not condition:
        raise UnsupportedError


def constant(size: Size) -> int:
    """Replaying one node is better than tying its whole region to the size that was traced."""
    if isinstance(size, Dim):
        raise UnsupportedError
    return size


def axis_of(x: Value, axis: int, extra: int = 0) -> int:
    rank = len(x.shape) + extra
    need(-rank <= axis < rank)
    return axis % rank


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
