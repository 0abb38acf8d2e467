"""Recognising `softmax(scale * (q @ k) + bias) @ v` in the loops between two products, however it was spelt.

Expressions here are trees: instructions whose `args` are instructions. They are simplified as if nothing were NaN. That
may be assumed only of the logits, since the kernel that relies on it declines a run in which one of those is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sot_kernels.loops.steps import Access, Body, Buffer, Instr, Loop

Tree: TypeAlias = Any

FLOOR = -64.0  # a logit this far below the largest counts for nothing, whether or not it is clamped there
_ABSORBING = -1e30  # adding this to a score is the same as replacing it
_TRUE, _FALSE, _UNKNOWN = Instr("const", "bool", attr=b"\1"), Instr("const", "bool", attr=b"\0"), Instr("unknown", "")


class Logits(NamedTuple):
    scale: float
    bias: Tree | None


def as_softmax(loops: Sequence[Loop], rank: int) -> Logits | None:
    """`loops` run from one product to the next. Each has `rank` axes of rows, and then at most one more."""
    first, *_, last = loops
    assert last.dot is not None
    known: dict[Buffer | None, Tree] = {}
    assumed: set[Tree] = set()  # not to be NaN
    for loop in loops[:-1]:
        if loop.is_scan or loop.shape[rank:] not in ((), first.shape[rank:]):
            return None
        trees: list[Tree] = []
        for instr in loop.body:
            trees.append(_tree(instr, trees, known, assumed, rank))
        for store in loop.stores:
            if store.access.buffer in known or store.access.offset != 0:
                return None
            tree = (
                Instr("reduce", "", (trees[store.value],), attr=store.combine) if store.combine else trees[store.value]
            )
            known[store.access.buffer] = store.access.strides, tree
    left, depth = last.dot.accesses[0], last.dot.attr
    weights = _stored(left._replace(strides=(*left.strides[:-1], depth.left_stride)), known, rank)
    logits = _softmax_of(weights) if depth.length == first.shape[-1] else None
    if logits is None or _has(logits, "reduce", "unknown"):
        return None
    return _linear(logits) if all(logits in (tree, _unshifted(tree)) for tree in assumed) else None


def add_tree(body: Body, tree: Tree) -> int:
    return body.add(tree._replace(args=tuple(add_tree(body, arg) for arg in tree.args)))


def _tree(instr: Instr, trees: Sequence[Tree], known: dict[Buffer | None, Tree], assumed: set[Tree], rank: int) -> Tree:
    if instr.op == "load" and instr.accesses[0].buffer in known:
        return _UNKNOWN if instr.args else _stored(instr.accesses[0], known, rank)
    args = tuple(trees[arg] for arg in instr.args)
    match instr.op, args:
        case "eq", (a, b) if a == b:
            assumed.add(a)
            return _TRUE
        case "not", (a,) if a == _TRUE:
            return _FALSE
        case "or" | "and", (a, b) if _TRUE in args or _FALSE in args:
            winner, loser = (_TRUE, _FALSE) if instr.op == "or" else (_FALSE, _TRUE)
            return winner if winner in args else b if a == loser else a
        case "select", (condition, a, _) if condition == _TRUE:
            return a
    return instr._replace(args=args)


def _stored(access: Access, known: dict[Buffer | None, Tree], rank: int) -> Tree:
    """What an earlier loop has put there, if it is read just as it was written."""
    strides, tree = known.get(access.buffer, ((), _UNKNOWN))
    is_same = access.offset == 0 and (*access.strides, 0)[: rank + 1] == (*strides, 0)[: rank + 1]
    return tree if is_same else _UNKNOWN


def _softmax_of(weights: Tree) -> Tree | None:
    if weights.op == "mul" and (inverse := weights.args[1]).op == "div" and _number(inverse.args[0]) == 1:
        powers, total = weights.args[0], _unwidened(inverse.args[1])
    elif weights.op == "div":
        powers, total = weights.args[0], _unwidened(weights.args[1])
    else:
        return None
    if (total.op, total.attr, powers.op) != ("reduce", "add", "exp") or _unwidened(total.args[0]) != powers:
        return None
    return _unshifted(_unclamped(powers.args[0]))


def _unshifted(tree: Tree) -> Tree | None:
    if tree.op != "sub":
        return None
    logits, largest = tree.args
    return logits if (largest.op, largest.attr, largest.args) == ("reduce", "max", (logits,)) else None


def _unwidened(tree: Tree) -> Tree:
    return tree.args[0] if tree.op == "cast" and tree.dtype.startswith("float") else tree


def _unclamped(tree: Tree) -> Tree:
    if tree.op != "select":
        return tree
    test, *choices = tree.args
    x, floor = choices if test.op == "le" else reversed(choices)
    is_clamp = (test.op, test.args) in (("le", (floor, x)), ("lt", (x, floor)))
    return x if is_clamp and _number(floor) <= FLOOR else tree


def _linear(tree: Tree) -> Logits | None:
    """A multiple of the first product, plus something that does not depend on it."""
    if tree.op == "dot":
        return Logits(1, None)
    sides = [position for position, arg in enumerate(tree.args) if _has(arg, "dot")]
    if len(sides) != 1 or (inner := _linear(tree.args[sides[0]])) is None:
        return None
    others = [arg for position, arg in enumerate(tree.args) if position not in sides]
    if tree.op in ("mul", "div") and inner.bias is None and 1e-6 < abs(factor := _number(others[0])) < 1e6:
        is_product = tree.op == "mul"
        return Logits(inner.scale * factor ** (1 if is_product else -1), None) if is_product or sides == [0] else None
    if tree.op == "add" and _number(others[0]) == 0:
        return inner
    if tree.op == "add" and inner.bias is None:
        return Logits(inner.scale, others[0])
    if tree.op == "select" and sides != [0] and _number(others[1]) <= _ABSORBING:
        args = list(tree.args)
        args[sides[0]] = inner.bias or Instr("const", "float32", attr=bytes(4))
        return Logits(inner.scale, tree._replace(args=tuple(args)))
    return None


def _has(tree: Tree, *ops: str) -> bool:
    return tree.op in ops or any(_has(arg, *ops) for arg in tree.args)


def _number(tree: Tree) -> float:
    return float(np.frombuffer(tree.attr, tree.dtype)[0]) if tree.op == "const" else math.nan
