"""Making a graph's calls again in static mode, where they build a program."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle.base import core

from sot_executor.graph import FunctionGraph, Input, Node, Poly, Var
from sot_executor.graph.ir import leaves, map_leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops.table import GET_ITEM, RULES, SET_ITEM


class NotStaticError(Exception):
    """A program cannot do exactly what a graph does."""

    @staticmethod
    def at(node: Node, why: str) -> NotStaticError:
        return NotStaticError(f"{node.op}{f' at {node.location}' if node.location else ''} {why}")


def _is_value(leaf: object) -> bool:
    return isinstance(leaf, core.pir.Value)


def _operator(name: str) -> Callable[..., Any]:
    function, reflected = getattr(operator, f"__{name.removeprefix('r')}__"), name.startswith("r")
    return lambda x, y: function(y, x) if reflected else function(x, y)


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight if bias is None else x @ weight + bias


def _filled(value: int) -> Callable[..., Any]:
    return lambda shape, dtype, place: paddle.full(shape, value, dtype)


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul".split()
_OPERATORS = {
    f"Tensor.__{name}__": _operator(name)
    for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *"eq ne lt le gt ge".split())
}
# Ops that have no static form, or whose C function takes no list that mixes ints with a program's values.
_STATIC_FORMS: dict[str, Callable[..., Any]] = {
    **_OPERATORS,
    **dict.fromkeys(
        ("Tensor.clone", "Tensor.detach", "Tensor.contiguous", "Tensor._copy_to"), lambda x, *_: paddle.assign(x)
    ),
    "Tensor": lambda value, **_: paddle.assign(value),
    "Tensor.stop_gradient": lambda x, flag: None,
    "py_layer": lambda outputs, inputs, context, settings: outputs,
    GET_ITEM: operator.getitem,
    SET_ITEM: vars(paddle.static)["setitem"],
    "linear": _linear,
    "full": lambda shape, value, dtype, place: paddle.full(shape, value, dtype),
    "zeros": _filled(0),
    "ones": _filled(1),
    "Tensor._tensor_use_gpudnn": lambda x, use_cudnn: paddle.assign(x),
    "reshape": paddle.reshape,
    "expand": paddle.expand,
    "tile": paddle.tile,
    "split": paddle.split,
    "slice": lambda x, axes, starts, ends, flags, dropped: paddle.slice(x, axes, starts, ends),
}


def check_writes(graph: FunctionGraph) -> None:
    """A program has no shared storage, so a write may change only a tensor that nothing else can see."""
    shared: set[Input] = set(graph.inputs)
    for node in graph.nodes:
        if any(var in shared for var in node.writes):
            raise NotStaticError.at(node, "writes to an input, or to a tensor that shares its storage")
        if node.op in RULES and RULES[node.op].view and not node.writes:
            shared.update((*node.results(), *(leaf for leaf in leaves(node.args[:1]) if isinstance(leaf, Var))))
        shared.update(new for old, new in node.renames.items() if old in shared)


def build(graph: FunctionGraph, inputs: Sequence[Any], wanted: Sequence[Var]) -> list[Any]:
    """Add the graph's ops to the program that is being built. A symbol's input may be a number or an int64 value."""
    values: dict[Input, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if not (node.stateful or node.op == "expect"):
            try:
                _add(node, values)
            except NotStaticError:
                raise
            except Exception as error:
                raise NotStaticError.at(
                    node, f"has no static form for these arguments ({type(error).__name__})"
                ) from error
    return [values[var] for var in wanted]


def _add(node: Node, values: dict[Input, Any]) -> None:
    args, named = map_leaves(functools.partial(_argument, values), (node.args, tuple(node.kwargs.values())))
    if node.op in _OPERATORS and isinstance(node.args[1], Poly) and _is_value(args[1]):
        args = (args[0], args[1].astype(args[0].dtype))  # as a Python number does, it takes the tensor's type
    result = _static_form(node)(*args, **dict(zip(node.kwargs, named, strict=True)))
    if node.writes and node.result is None:
        values[node.writes[0]] = result
    for old, new in node.renames.items():
        values[new] = paddle.assign(values[old])
        values[new].stop_gradient |= new.stop_gradient
    results = [result] if _is_value(result) else list(leaves(result))
    for var, value in zip(leaves(node.result), results, strict=False):
        if isinstance(var, Var) and var.dtype != "void":
            _confirm(node, var, value)
            value.stop_gradient |= var.stop_gradient  # as under `no_grad`, or from `detach`
            values[var] = value


def _static_form(node: Node) -> Callable[..., Any]:
    op = node.op.removesuffix("_") if node.writes and node.op not in _STATIC_FORMS else node.op
    form: Callable[..., Any] | None = _STATIC_FORMS.get(op) or getattr(core.pir.ops, op, None)
    if form is None:
        raise NotStaticError.at(node, "has no static form")
    return form


def _argument(values: Mapping[Input, Any], leaf: Any) -> Any:
    if isinstance(leaf, Poly):
        terms = [functools.reduce(operator.mul, [values[s] for s in monomial], scale) for monomial, scale in leaf.terms]
        return functools.reduce(operator.add, terms)
    return values[leaf] if isinstance(leaf, Input) else leaf


def _confirm(node: Node, var: Var, value: Any) -> None:
    """Static mode infers types by rules of its own, which do not always agree with eager mode."""
    dtype, shape = str(value.dtype).removeprefix("paddle."), list(value.shape)
    sizes = [hint(size) for size in var.shape]
    if (
        dtype != var.dtype
        or len(shape) != len(sizes)
        or any(a not in (b, -1) for a, b in zip(shape, sizes, strict=True))
    ):
        raise NotStaticError.at(node, f"gives {dtype}{shape} in static mode, and {var.dtype}{sizes} eagerly")
