"""What rules are written with: their context, the types of their arguments, and how they decline."""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from sot_executor.paddle_abi.version import PADDLE_3_2
from sot_kernels import Dim, Size, Value, dim, ops

NOT_FLOAT = "its input is not floating-point"
_TOO_LARGE = "it is given an int that is too large"


class UnsupportedError(Exception):
    """This node is left to replay. The reason is what `sot.explain` shows."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)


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
# None stands for a result that the rule does not compute, and that must be unused.
Lowered: TypeAlias = Value | View | Sequence[Value | View | None]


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

    def require(self, condition: Value, *numbers: Number) -> None:
        """What Paddle demands of some numbers. Constants met it when traced, and others are checked in each call."""
        if any(isinstance(number, (Dim, Float)) for number in numbers):
            self.checks.append(condition)

    def scalar(self, number: Number, dtype: str) -> Value:
        """A Python number in a tensor's dtype. Paddle passes numbers as doubles, so integers must be exact as one."""
        if isinstance(number, Dim):
            self._keep_exact(number)
        if np.dtype(dtype).kind == "f":
            if isinstance(number, Float):
                return ops.cast(number.value, dtype)
            need(not isinstance(number, int) or abs(number) < 2**63, _TOO_LARGE)
            return ops.as_value(number if isinstance(number, Dim) else float(number), dtype)
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if isinstance(number, (float, Float)):
            raise UnsupportedError("it is given a float for a tensor of integers")
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = self.at_most(max(low, -(2**53)), number) and self.at_most(number, min(high, 2**53))
        need(fits, _TOO_LARGE)
        return ops.as_value(number, dtype)

    def _keep_exact(self, number: Dim) -> None:
        """Python's ints never overflow, so bound each name in a polynomial until an int64 cannot either."""
        degree = max(len(names) for names, _ in number.terms)
        limit = int((2**62 // sum(abs(scale) for _, scale in number.terms)) ** (1 / degree))
        for name in sorted({name for names, _ in number.terms for name in names}):
            need(self.at_most(-limit, dim(name)) and self.at_most(dim(name), limit), _TOO_LARGE)

    def setting(self, number: Number) -> Value:
        """An attribute that is a C float in Paddle 3.2, and a double since."""
        return self.single(number) if PADDLE_3_2 else self.scalar(number, self.dtype)

    def single(self, number: Number) -> Value:
        """An attribute that Paddle keeps as a C float, even for float64 tensors."""
        return ops.cast(self.scalar(number, "float32"), self.dtype)


def need(condition: bool, otherwise: str) -> None:
    """`otherwise` says what is wrong with the call, as in "its slope is negative"."""
    if not condition:
        raise UnsupportedError(otherwise)


def constant(size: Size) -> int:
    """Replaying one node is better than tying its whole region to the size that was traced."""
    if isinstance(size, Dim):
        raise UnsupportedError("it needs a constant where a size varies")
    return size


def masked(g: Value, mask: Value) -> Value:
    """Paddle's gradients multiply by a mask, so an infinite gradient becomes NaN where it is blocked."""
    return g * ops.cast(mask, g.dtype)


def axis_of(x: Value, axis: int, extra: int = 0) -> int:
    rank = len(x.shape) + extra
    need(-rank <= axis < rank, "its input has no such axis")
    return axis % rank
