"""Running an op for real, and adding what was observed to the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from sot_executor import reasons
from sot_executor.errors import asks_for_break
from sot_executor.graph import Node, Opaque, Poly, Var
from sot_executor.graph.ir import leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops import contents, modes
from sot_executor.ops.operands import describe, is_tensor, operand, stops_gradient
from sot_executor.ops.prediction import predict_shapes
from sot_executor.ops.shapes import Shape
from sot_executor.ops.table import DIVISIONS, GET_ITEM, RULES, SET_ITEM
from sot_executor.trace import fields
from sot_executor.trace.atoms import is_literal
from sot_executor.trace.sequences import new_list, new_tuple
from sot_executor.trace.trace import NO_KEYWORDS, Trace
from sot_executor.trace.value import TensorRef, Value, const
from sot_executor.vm.locations import user_location

_TENSOR_KEYWORDS = frozenset({"x", "y", "input", "other", "index", "indices", "condition", "mat2"})
_SCALAR_RANGE = 1 << 31


def record(
    t: Trace, op: str, target: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value] = NO_KEYWORDS
) -> Value:
    if op not in RULES or ("out" in kwargs and not t.is_(kwargs["out"], None)):
        raise reasons.UNKNOWN_OP(op=f"{op} with `out`" if op in RULES else op)
    return _Recording(t, op, target, args, kwargs).run()


class _Recording:
    """One call of an op."""

    def __init__(
        self, t: Trace, op: str, target: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value]
    ) -> None:
        self.t, self.rule = t, RULES[op]
        self.args, self.kwargs = args, kwargs
        self.tensors: dict[Var, Value] = {}
        operands = tuple(operand(t, arg, self.tensors) for arg in args)
        named = {name: operand(t, arg, self.tensors) for name, arg in kwargs.items()}
        self.node = Node(op, target, operands, named, random=self.rule.random, location=user_location(t.frames))

    def run(self) -> Value:
        t, node = self.t, self.node
        self._require_static_shape()
        modes.guard_for_op(t)
        node.writes = self._written()
        self._guard_against_refusal()
        node.fallible = self._can_fail()
        if node.fallible and t.tape.wrote_input:
            raise reasons.FALLIBLE_AFTER_WRITE(op=node.op)
        try:
            result = node.target(
                *[arg.obj for arg in self.args], **{name: arg.obj for name, arg in self.kwargs.items()}
            )
        except Exception as error:
            if asks_for_break(error):
                raise reasons.MARKED_ERROR(error=f"a {type(error).__name__} from {node.op}") from None
            raise reasons.StepFailed(reasons.FAILING_OP(op=node.op, error=type(error).__name__), error) from None
        t.outcome = result
        if not node.writes and result is not None and is_literal(result):
            return const(result)  # an operator has declined its operand
        value = self._observe(result)
        t.tape.nodes.append(node)
        return value

    # Before the op runs

    def _require_static_shape(self) -> None:
        node, masked = self.node, False
        if node.op in (GET_ITEM, SET_ITEM):
            index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            sizes = [item for item in index if isinstance(item, slice)]
            masked = node.op == GET_ITEM and any(map(self._is_mask, index))
        else:
            named = [arg for name, arg in node.kwargs.items() if name not in _TENSOR_KEYWORDS]
            sizes = [*node.args[self.rule.tensors :], *named] if self.rule.takes_sizes else []
        unknown = any(isinstance(leaf, Var) and leaf not in self.t.tape.contents for leaf in leaves(sizes))
        if self.rule.data_dependent or masked or unknown:
            raise reasons.DATA_DEPENDENT_SHAPE(op=node.op)
        self.sizes = {leaf for leaf in leaves(sizes) if isinstance(leaf, Var)}

    def _is_mask(self, item: Any) -> bool:
        if isinstance(item, Opaque):
            return bool(self.t.tape.inputs[item].obj.dtype == bool)
        return isinstance(item, Var) and item.dtype == "bool"

    def _written(self) -> tuple[Var, ...]:
        node = self.node
        if node.op == "batch_norm" and node.args[5] is True and node.args[10] is False:
            return ()  # in test mode, with no trainable statistics
        places = [node.args[at] if at < len(node.args) else tuple(node.kwargs.values()) for at in self.rule.writes]
        return tuple(leaf for leaf in leaves(places) if isinstance(leaf, Var))

    def _guard_against_refusal(self) -> None:
        """Rule out the errors that come after a write, when it is too late to start again."""
        t = self.t
        for var in self.node.writes:
            if not var.stop_gradient and not self.tensors[var].is_fresh:
                t.pin(fields.get(t, self.tensors[var], "is_leaf"))  # Paddle writes to a leaf, and only then objects
        for leaf in leaves(self.node.args) if t.tape.wrote_input else ():
            if isinstance(leaf, Poly):
                t.symbols.less(leaf, _SCALAR_RANGE)
                t.symbols.less(-_SCALAR_RANGE, leaf)

    def _can_fail(self) -> bool:
        """Whether the op can raise on some call that passes the guards."""
        node = self.node
        if node.op in (GET_ITEM, SET_ITEM):
            return any(
                isinstance(leaf, (Var, Opaque)) and not self._is_mask(leaf) for leaf in leaves(node.args[1])
            ) or (any(map(self._is_mask, leaves(node.args[1]))) and isinstance(node.args[-1], Var))
        if node.op in DIVISIONS or node.op.removesuffix("_") in DIVISIONS:
            divisor = node.args[1] if len(node.args) > 1 and "__r" not in node.op else None
            safe = type(divisor) in (int, float) and not -1 <= divisor < 1  # type: ignore[operator]
            return not safe and all("int" in var.dtype or var.dtype == "bool" for var in self.tensors)
        return self.rule.fallible

    # After it has run

    def _observe(self, result: Any) -> Value:
        t, node = self.t, self.node
        produced = [leaf for leaf in leaves(result) if is_tensor(leaf)]
        predicted = predict_shapes(t, node, self.rule, self.sizes, [tuple(tensor.shape) for tensor in produced])
        shapes = dict(zip(map(id, produced), predicted, strict=True))
        node.renames = {var: new for var in self.tensors if (new := self._changed(var, shapes))}
        for var, new in node.renames.items():
            self.tensors[var].parts.var = new
            if not self.tensors[var].is_fresh:
                t.tape.wrote_input = True
                t.note_edit(self.tensors[var])
        t.tape.wrote_input |= any(self.tensors[var].parts.borrowed for var in node.writes)
        known = {id(value.obj): value for value in self.tensors.values()}
        borrowed = self.rule.view and any(value.parts.borrowed for value in self.tensors.values())
        for tensor in produced:
            if id(tensor) not in known:
                ref = TensorRef(self._var_of(tensor, shapes[id(tensor)]), borrowed)
                known[id(tensor)] = Value(tensor, ref, ref)
        value, node.result = self._wrap(result, known)
        contents.learn(t, node, self.rule)
        return value

    def _wrap(self, obj: Any, tensors: Mapping[int, Value]) -> tuple[Value, Any]:
        """A result as a value, and as the node has it."""
        if type(obj) in (list, tuple):
            parts = [self._wrap(item, tensors) for item in obj]
            build = new_list if type(obj) is list else new_tuple
            return build(self.t, [value for value, _ in parts]), type(obj)(name for _, name in parts)
        return (tensors[id(obj)], tensors[id(obj)].parts.var) if is_tensor(obj) else (const(obj), None)

    def _changed(self, var: Var, new_shapes: Mapping[int, Shape]) -> Var | None:
        """A new name for an argument whose metadata the op has changed."""
        obj = self.tensors[var].obj
        if var not in self.node.writes and var.stop_gradient == stops_gradient(obj):
            return None
        dtype, shape, device = describe(obj)
        sizes = new_shapes.get(id(obj), var.shape if shape == tuple(map(hint, var.shape)) else shape)
        simplify = self.t.symbols.simplify
        before = (var.dtype, tuple(map(simplify, var.shape)), var.stop_gradient, var.device)
        after = (dtype, tuple(map(simplify, sizes)), stops_gradient(obj), device)
        return None if before == after else self.t.tape.var(*after)

    def _var_of(self, tensor: paddle.Tensor, shape: Shape) -> Var:
        try:
            dtype, _, device = describe(tensor)
        except reasons.Stop:  # some ops leave the results that they have no use for without storage
            dtype, device, shape = "void", "cpu", ()
        return self.t.tape.var(dtype, shape, stops_gradient(tensor), device)
