"""Running an op for real, and adding what was observed to the graph."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from sot_executor.base import reasons
from sot_executor.base.errors import asks_for_break
from sot_executor.capture.recording import contents, modes
from sot_executor.capture.recording.numbers import may_be_refused
from sot_executor.capture.recording.operands import VOID, describe, is_tensor, layout_of, operand, stops_gradient
from sot_executor.capture.recording.shape_inference import predict_shapes, size_tensors
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.sequences import new_list, new_tuple
from sot_executor.capture.trace.trace import NO_KEYWORDS, Trace
from sot_executor.capture.trace.value import TensorRef, Value, const
from sot_executor.capture.vm.locations import user_location
from sot_executor.graph import Node, Var
from sot_executor.graph.ir import leaves, tensors_in
from sot_executor.graph.sizes import hint, is_from_data
from sot_executor.ops import OPS
from sot_executor.ops.registry import ask
from sot_executor.ops.shape_rules import Shape


def record(
    t: Trace, op: str, target: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value] = NO_KEYWORDS
) -> Value:
    if op not in OPS:
        raise reasons.UNKNOWN_OP(op=op)
    try:
        return _Recording(t, op, target, args, kwargs).run()
    finally:
        t.symbols.data.op = None


def _strides_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.strides)


class _Recording:
    """One call of an op."""

    def __init__(
        self, t: Trace, op: str, target: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value]
    ) -> None:
        self.t, self.op = t, OPS[op]
        self.args, self.kwargs = args, kwargs
        self.tensors: dict[Var, Value] = {}
        operands = tuple(operand(t, self.op, arg, self.tensors) for arg in args)
        named = {name: operand(t, self.op, arg, self.tensors) for name, arg in kwargs.items()}
        signature = self.op.signature_for(operands)
        if (arguments := signature.bind(operands, named)) is None:
            raise reasons.OP_ARGUMENT(kind="list of arguments that does not fit its signature")
        self.node = Node(op, target, operands, named, location=user_location(t.frames), arguments=arguments)
        self.sizes = size_tensors(t, self.node, self.op, signature)

    def run(self) -> Value:
        t, node, op = self.t, self.node, self.op
        modes.guard_for_op(t)
        node.writes, node.random = op.written(node.arguments), ask(op.random, node.arguments)
        self._guard_against_refusal()
        fails_on_data = ask(op.fallible, node.arguments)
        node.fallible = may_be_refused(t.symbols, op, node.arguments) or fails_on_data
        if ask(op.data_dependent_axis, node.arguments) is not None or self._has_size_from_data():
            node.fallible, t.symbols.data.op = True, node
        if ask(op.by_strides, node.arguments):
            self._guard_layout(node.arguments["x"])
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
        if fails_on_data and t.tape.wrote_input:
            self._add_pure_form_first()
        t.tape.nodes.append(node)
        t.tape.mutations += bool(node.writes or node.renames)
        only_counts_or_views = (op.view or node.defines) and all(var.stop_gradient for var in self.tensors)
        if t.symbols.data.op and not only_counts_or_views:
            t.symbols.stay_empty(node.sizes_from_data())
        return value

    def _has_size_from_data(self) -> bool:
        symbols = self.t.symbols
        if not symbols.data.count:
            return False
        sizes = [*(size for var in self.tensors for size in var.shape), *leaves([*self.node.arguments.values()])]
        known = [x for var in self.tensors if var in self.t.tape.contents for x in self.t.tape.contents[var].symbols]
        return any(x.from_data for x in known) or any(is_from_data(symbols.simplify(x)) for x in sizes)

    def _guard_against_refusal(self) -> None:
        """Rule out the errors that come after a write, when it is too late to start again."""
        t = self.t
        for var in self.node.writes:
            if not var.stop_gradient and not self.tensors[var].is_new:
                t.pin(fields.get(t, self.tensors[var], "is_leaf"))  # Paddle writes to a leaf, and only then objects
            if self.op.retypes and self.op.pure and not self._is_contiguous(var):
                raise reasons.OP_ARGUMENT(kind="view whose dtype it changes in place")

    def _guard_layout(self, var: Var) -> None:
        """For an op whose values may depend on strides, which no other guard covers."""
        if self._is_contiguous(var):
            return
        if var in self.t.tape.inputs:
            self.t.specialise_literal(self.t.query(_strides_of, self.t.tape.inputs[var]))
        strides = _strides_of(self.tensors[var].obj)
        self.node.by_strides = any(outer <= inner for outer, inner in itertools.pairwise(strides))

    def _is_contiguous(self, var: Var) -> bool:
        t = self.t
        if var in t.tape.inputs:
            return bool(t.pin(t.query(paddle.Tensor.is_contiguous, t.tape.inputs[var])))
        return self.tensors[var].is_new and not t.tape.is_view(var)

    def _add_pure_form_first(self) -> None:
        """An op that fails halfway through an input would do that half twice, so its pure form goes first."""
        node, name = self.node, self.op.pure
        pure = getattr(paddle._C_ops, name, None)
        if pure and isinstance(like := node.result, Var):
            result = self.t.tape.var(like.dtype, like.shape, like.stop_gradient, like.device)
            self.t.tape.nodes.append(
                dataclasses.replace(node, op=name, target=pure, result=result, writes=(), renames={})
            )

    def _observe(self, result: Any) -> Value:
        t, node = self.t, self.node
        produced = [leaf for leaf in leaves(result) if is_tensor(leaf)]
        counted = list(leaves(result)) if self.op.gaps else produced
        observed = [None if tensor is None else tuple(tensor.shape) for tensor in counted]
        predicted = predict_shapes(t, node, self.op, self.sizes, observed)
        outs = [self.tensors[var].obj for var in tensors_in(node.arguments.get("out"))]
        shapes = {id(tensor): shape for some in (counted, outs) for tensor, shape in zip(some, predicted, strict=False)}
        self._follow_changes(shapes)
        # A result may share the storage of `out`, and a view that of any argument.
        bases = list(self.tensors) if self.op.view else node.writes
        borrowed = any(self.tensors[var].parts.borrowed for var in bases)
        known = {id(value.obj): value for value in self.tensors.values()}
        for position, tensor in enumerate(produced):
            if id(tensor) not in known:
                var = self._var_of(tensor, shapes.get(id(tensor)))
                shares = position > 0 or not self.op.statistics
                t.tape.note_view(var, bases if shares else ())
                ref = TensorRef(var, borrowed and shares)
                known[id(tensor)] = Value(tensor, ref, ref)
        value, node.result = self._wrap(result, known)
        if all(var.stop_gradient for var in self.tensors):
            t.tape.new_leaves |= {x.parts.var: x for x in known.values() if not x.parts.var.stop_gradient}
        contents.learn(t, node, self.op)
        return value

    def _follow_changes(self, shapes: Mapping[int, Shape | None]) -> None:
        t, node = self.t, self.node
        node.renames = {var: new for var in self.tensors if (new := self._changed(var, shapes))}
        for var, new in node.renames.items():
            self.tensors[var].parts.var = new
            t.tape.note_view(new, [var])
            if (var.dtype, var.shape) != (new.dtype, new.shape):
                t.tape.reshaped.append(var)
            if var in t.tape.inputs:
                t.tape.wrote_input = True
                t.note_edit(t.tape.inputs[var])
        lasting = [var for var in node.writes if not (self.op.statistics and var in t.tape.inputs)]
        t.tape.wrote_input |= any(self.tensors[var].parts.borrowed for var in lasting)

    def _wrap(self, obj: Any, tensors: Mapping[int, Value]) -> tuple[Value, Any]:
        """A result as a value, and as the node has it."""
        if type(obj) in (list, tuple):
            parts = [self._wrap(item, tensors) for item in obj]
            build = new_list if type(obj) is list else new_tuple
            return build(self.t, [value for value, _ in parts]), type(obj)(name for _, name in parts)
        if not is_tensor(obj):
            return const(obj), None
        return tensors[id(obj)], tensors[id(obj)].parts.var

    def _changed(self, var: Var, new_shapes: Mapping[int, Shape | None]) -> Var | None:
        """A new name for an argument whose metadata the op has changed."""
        obj = self.tensors[var].obj
        if (var not in self.node.writes or self.op.unversioned) and var.stop_gradient == stops_gradient(obj):
            return None
        dtype, shape, device = describe(obj)
        sizes = new_shapes.get(id(obj)) or (var.shape if shape == tuple(map(hint, var.shape)) else shape)
        simplify = self.t.symbols.simplify
        before = (var.dtype, tuple(map(simplify, var.shape)), var.stop_gradient, var.device)
        after = (dtype, tuple(map(simplify, sizes)), stops_gradient(obj), device)
        return None if before == after else self.t.tape.var(*after)

    def _var_of(self, tensor: paddle.Tensor, shape: Shape | None) -> Var:
        """A result is void if it has no storage, or no rule gives its shape. Those are only for `backward`."""
        try:
            dtype, _, device = describe(tensor)
        except reasons.Stop:
            shape = None
        if shape is None:
            return self.t.tape.var(VOID, (), stops_gradient(tensor), "cpu")
        return self.t.tape.var(dtype, shape, stops_gradient(tensor), device, layout_of(tensor) if self.op.view else ())
