"""The table of ops. An op that is not in it breaks the graph.

A shape rule, like a trait that is a function, has parameters for just the arguments that it needs, under their names
in the op's signature. With `**arguments` it gets them all.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, overload

from paddle.base import core

from sot_executor.graph import Node, Size, Var
from sot_executor.graph.ir import tensors_in
from sot_executor.ops.shape_rules import broadcast, broadcast_in_place
from sot_executor.ops.signatures import Signature

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])
Trait: TypeAlias = _T | Callable[..., _T]  # read with `ask`


@dataclasses.dataclass(frozen=True, slots=True)
class Op:
    signature: str | Callable[[Sequence[Any]], str]  # which the positional arguments may choose
    shape: Callable[..., Any] | None = None  # without a rule, the op's sizes become static

    # Its arguments
    symbolic: bool = False  # it takes any numbers that `shape` lets through; otherwise ints are made static
    checks: str = ""  # but for these parameters, whose values it may refuse all the same
    accepts: Callable[..., bool] | None = None  # of those numbers: true only if it will not refuse them
    data: str = ""  # the attributes that decide no shape, so that any tensor may stand for them
    clamped: Callable[..., Mapping[str, Any]] | None = None  # arguments to the same effect that are never out of range
    is_operator: bool = False  # the class of a NumPy scalar takes part in choosing the dtype
    takes_uninitialised: bool = False  # a tensor may have no storage yet

    # Its results
    data_dependent_axis: Trait[int | None] = None  # one whose length is `COUNT`. Without a rule the graph breaks.
    gaps: bool = False  # a result may be None, and `shape` counts it all the same
    view: bool = False  # a result may share an argument's storage
    by_strides: Trait[bool] = False  # the values depend on how `x` is laid out
    reads_data: bool = True  # or only the shape of `x`
    undefined: bool = False  # it may expose memory that nothing has written
    elements: Callable[..., list[Size]] | None = None  # the values, if those of its operands are known sizes

    # Its effects
    writes: str | Callable[..., Sequence[Var]] = ""  # the names of the tensors, or a function that gives them
    unversioned: bool = False  # it writes only data, and autograd does not notice
    statistics: bool = False  # it writes only running statistics, and they are its further results
    retypes: bool = False  # its in-place form changes the dtype, and fails halfway unless the tensor is contiguous
    compacts: bool = False  # it makes `x` contiguous in place
    pure: str = ""  # of an in-place form, the op that it is derived from
    fallible: Trait[bool] = False  # it may raise on some data, or on sizes that `shape` does not check
    random: Trait[bool] = False  # it draws from Paddle's generator

    # Its gradients
    sparse_gradient: Trait[bool] = False
    custom_gradient: bool = False  # the user's Python code computes it
    changes_gradients: Callable[..., list[tuple[Var, Var]]] | None = None  # the leaves, each with its gradient

    def signature_for(self, args: Sequence[Any]) -> Signature:
        return Signature.parse(self.signature if isinstance(self.signature, str) else self.signature(args))

    def written(self, arguments: Mapping[str, Any]) -> tuple[Var, ...]:
        if not self.writes and "out" not in arguments:
            return ()
        writes = self.writes
        targets = [*map(arguments.get, writes.split())] if isinstance(writes, str) else ask(writes, arguments)
        return tuple(tensors_in([targets, arguments.get("out")]))


OPS: dict[str, Op] = {}
_PLAIN = Op("")


def traits_of(node: Node) -> Op:
    """A change of mode, or a node that a backend has made, has none."""
    return OPS.get(node.op, _PLAIN)


@overload
def ask(trait: Callable[..., _T], arguments: Mapping[str, Any], *leading: Any) -> _T: ...
@overload
def ask(trait: Trait[_T], arguments: Mapping[str, Any]) -> _T: ...
def ask(trait: Any, arguments: Mapping[str, Any], *leading: Any) -> Any:
    """What a trait or a rule says of one call. A function takes `leading` first."""
    if not callable(trait):
        return trait
    code = trait.__code__
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        names = code.co_varnames[len(leading) : code.co_argcount]
        arguments = {name: arguments[name] for name in names if name in arguments}
    return trait(*leading, **arguments)


def define(names: str, signature: Any, shape: Callable[..., Any] | None = None, **traits: Any) -> None:
    """Adds ops, and the in-place forms that Paddle has of them, such as `add_`."""
    op = Op(signature, shape, **traits)
    for name in names.split():
        if name in OPS and not OPS[name].pure:
            raise ValueError(f"{name} is defined twice")
        OPS[name] = op
        if not op.writes and hasattr(core.eager.ops, f"{name}_"):
            target, in_place = op.signature_for(()).parameters[0], broadcast_in_place if shape is broadcast else shape
            OPS.setdefault(f"{name}_", dataclasses.replace(op, shape=in_place, writes=target, pure=name))


def shape_of(names: str, signature: Any, **traits: Any) -> Callable[[_F], _F]:
    """`define`, as the decorator of a shape rule."""

    def register(rule: _F) -> _F:
        define(names, signature, rule, **traits)
        return rule

    return register


def composite(names: str, signature: str, shape: Callable[..., Any], **traits: Any) -> None:
    """Adds functions that Paddle writes in Python, and that a graph holds as one op each, under their public names.

    They look at data, or call NumPy, only in ways that leave the types and shapes of their results alone.
    """
    define(" ".join(f"paddle.{name}" for name in names.split()), signature, shape, fallible=True, **traits)
