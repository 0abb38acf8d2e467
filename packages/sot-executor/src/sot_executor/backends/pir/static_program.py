"""Making a graph's calls again in static mode, where they build a program."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import paddle
from paddle.base import core

from sot_executor.backends.pir.static_forms import FORMS, Form
from sot_executor.backends.pir.static_mode import Value, ops
from sot_executor.base.errors import ExportError
from sot_executor.graph import FunctionGraph, Input, Node, Poly, Symbol, Var
from sot_executor.graph.ir import leaves, map_leaves
from sot_executor.ops import traits_of


class NotStaticError(Exception):
    """A program cannot do exactly what a node does. `why` has the node as its subject."""

    def __init__(self, node: Node, why: str) -> None:
        super().__init__(f"{node.op}{f' at {node.location}' if node.location else ''} {why}")
        self.node, self.why = node, why


def dtype_of(name: Input) -> str:
    """A number is a scalar in a program."""
    if isinstance(name, Symbol):
        return "int64" if isinstance(name.hint, int) else "float64"
    return name.dtype


def build(graph: FunctionGraph, values: dict[Input, Any]) -> None:
    """Add the graph's ops to the program that is being built, and their results to `values`.

    A node that gives and changes no tensor is left out.
    """
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.operands())}
    for node in graph.nodes:
        if node.result is None and not node.writes and not node.renames:
            continue
        try:
            _add(node, values)
        except (NotStaticError, ExportError):
            raise
        except Exception as error:
            raise NotStaticError(node, f"has no static form for these arguments ({type(error).__name__})") from error
        for var in node.results():
            if var in used and var.dtype != "void":
                _declare(node, var, values[var])


def _add(node: Node, values: dict[Input, Any]) -> None:
    args, named = _arguments(values, (node.args, tuple(node.kwargs.values())))
    result = _static_form(node)(*args, **dict(zip(node.kwargs, named, strict=True)))
    if node.writes and node.result is None:
        values[node.writes[0]] = result
    for old, new in node.renames.items():
        values[new] = ops.assign(values[old])
        values[new].stop_gradient |= new.stop_gradient
    for var, value in zip(leaves(node.result), leaves(result), strict=False):
        if isinstance(var, Var) and var.dtype != "void" and value is not None and value.initialized():
            value.stop_gradient |= var.stop_gradient  # as under `no_grad`, or from `detach`
            values[var] = value


def _static_form(node: Node) -> Form:
    traits = traits_of(node)
    forms = [FORMS.get(name) or getattr(ops, name, None) for name in (traits.pure, node.op)]
    is_composite = node.op.startswith("paddle.")  # Paddle writes those in Python, for both modes
    form: Form | None = next(filter(None, forms), node.target if is_composite else None)
    if form is None:
        raise NotStaticError(node, "has no static form")
    if traits.is_operator and isinstance(node.arguments["y"], (Poly, Symbol)):
        return lambda x, number: form(x, _like_a_python_number(number, x))
    return form


def _arguments(values: Mapping[Input, Any], tree: Any) -> Any:
    def evaluate(leaf: Any) -> Any:
        if isinstance(leaf, Poly):
            terms = [
                functools.reduce(operator.mul, map(values.__getitem__, monomial), scale)
                for monomial, scale in leaf.terms
            ]
            return functools.reduce(operator.add, terms)
        return values[leaf] if isinstance(leaf, Input) else leaf

    return map_leaves(evaluate, tree)


def _like_a_python_number(number: Value, tensor: Value) -> Value:
    """A number takes the type of the tensor that it meets, unless that would drop its fraction."""
    is_lossy = paddle.is_floating_point(number) and not (paddle.is_floating_point(tensor) or paddle.is_complex(tensor))
    return number.astype("float32" if is_lossy else tensor.dtype)


def _declare(node: Node, var: Var, value: Value) -> None:
    """Static mode infers types by rules of its own, which lose sizes, and get some wrong if another size varies."""
    if (dtype := str(value.dtype).removeprefix("paddle.")) != var.dtype:
        raise NotStaticError(node, f"gives {dtype} in static mode, and {var.dtype} eagerly")
    if value.shape != (shape := [size if isinstance(size, int) else -1 for size in var.shape]):
        value.set_type(core.pir.create_shaped_type(value.type(), shape))
