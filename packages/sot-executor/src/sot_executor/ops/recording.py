"""Running an op for real, and adding what was observed to the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import paddle

from sot_executor import reasons
from sot_executor.errors import asks_for_break
from sot_executor.graph import Node, Opaque, Poly, Symbol, Var
from sot_executor.graph.ir import leaves, map_leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops import modes, shapes
from sot_executor.ops.operands import describe, is_tensor, operand, stops_gradient
from sot_executor.ops.shapes import Shape
from sot_executor.ops.table import DIVISIONS, RULES, Rule
from sot_executor.trace.atoms import is_literal
from sot_executor.trace.sequences import new_list, new_tuple
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import TensorRef, Value, const
from sot_executor.vm.locations import user_location

_INDEXING = ("Tensor._getitem_dygraph", "Tensor._setitem_dygraph")
_TENSOR_KEYWORDS = frozenset({"x", "y", "input", "other", "index", "indices", "condition", "mat2"})
_KEYWORD_ALIASES = {"dim": "axis", "input": "x", "other": "y"}
_SCALAR_RANGE = 1 << 31


def record(t: Trace, op: str, target: Callable[..., Any], args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    rule = RULES.get(op)
    if rule is None or (kwargs.get("out") and not t.is_(kwargs["out"], None)):
        raise reasons.UNKNOWN_OP(op=op if rule is None else f"{op} with `out`")
    recording = Recording(t, rule)
    return recording.run(
        op, target, [recording.add(arg) for arg in args], {k: recording.add(v) for k, v in kwargs.items()}, args, kwargs
    )


class Recording:
    """One call of an op."""

    def __init__(self, t: Trace, rule: Rule) -> None:
        self.t, self.rule = t, rule
        self.tensors: dict[Var, Value] = {}

    def add(self, value: Value) -> Any:
        return operand(self.t, value, self.tensors)

    def run(
        self,
        op: str,
        target: Callable[..., Any],
        operands: Sequence[Any],
        named: Mapping[str, Any],
        args: Sequence[Value],
        kwargs: Mapping[str, Value],
    ) -> Value:
        t = self.t
        node = Node(op, target, tuple(operands), dict(named), random=self.rule.random, location=user_location(t.frames))
        if self._has_data_dependent_shape(node):
            raise reasons.DATA_DEPENDENT_SHAPE(op=op)
        modes.guard_for_op(t)
        node.writes = self._written(node)
        node.fallible = self._can_fail(node)
        if node.fallible and t.tape.wrote_input:
            raise reasons.FALLIBLE_AFTER_WRITE(op=op)
        try:
            t.outcome = result = target(*[arg.obj for arg in args], **{name: arg.obj for name, arg in kwargs.items()})
        except Exception as error:
            summary = type(error).__name__
            if asks_for_break(error):
                raise reasons.MARKED_ERROR(error=f"a {summary} from {op}") from None
            raise reasons.StepFailed(reasons.FAILING_OP(op=op, error=summary), error) from None
        if not node.writes and result is not None and is_literal(result):
            return const(result)  # an operator has declined its operand
        value = self._observe(node, result)
        t.tape.nodes.append(node)
        return value

    # Before the op runs

    def _has_data_dependent_shape(self, node: Node) -> bool:
        if self.rule.data_dependent:
            return True
        if node.op in _INDEXING:
            index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            bounds = [leaf for item in index if isinstance(item, slice) for leaf in leaves(item)]
            masked = node.op == _INDEXING[0] and any(map(self._is_mask, index))
            return masked or any(isinstance(bound, Var) for bound in bounds)
        attributes = (node.args[self.rule.tensors :], [v for k, v in node.kwargs.items() if k not in _TENSOR_KEYWORDS])
        unknown = [leaf for leaf in leaves(attributes) if isinstance(leaf, Var) and self._fill_of(leaf) is leaf]
        return (
            bool(unknown)
            and self.rule.tensors < len(node.args) + len(node.kwargs)
            and self.rule.shape is not shapes.like_first
        )

    def _is_mask(self, item: Any) -> bool:
        if isinstance(item, Opaque):
            return bool(self.t.tape.inputs[item].obj.dtype == bool)
        return isinstance(item, Var) and item.dtype == "bool"

    def _fill_of(self, leaf: Any) -> Any:
        fill = self.tensors[leaf].parts.fill if isinstance(leaf, Var) else None
        return leaf if fill is None else fill

    def _written(self, node: Node) -> tuple[Var, ...]:
        if node.op == "batch_norm" and node.args[5] is True and node.args[10] is False:
            return ()  # in test mode, with no trainable statistics
        places = [node.args[at] if at < len(node.args) else tuple(node.kwargs.values()) for at in self.rule.writes]
        return tuple(leaf for leaf in leaves(places) if isinstance(leaf, Var))

    def _can_fail(self, node: Node) -> bool:
        """Whether the op can raise on some call that passes the guards."""
        if self.rule.fallible or any(self._may_be_a_leaf(var) for var in node.writes):
            return True
        if node.op in _INDEXING:
            return any(isinstance(leaf, (Var, Opaque)) for leaf in leaves(node.args[1]))
        if node.op.rstrip("_") in DIVISIONS or node.op in DIVISIONS:
            divisor = node.args[0 if "__r" in node.op else -1] if node.args else None
            constant = type(divisor) in (int, float) and divisor >= 1 or (type(divisor) is int and divisor < -1)
            return not constant and all("int" in var.dtype or var.dtype == "bool" for var in self.tensors)
        if self.t.tape.wrote_input:
            for leaf in leaves(node.args):
                if isinstance(leaf, Poly):  # too large an int would be refused
                    self.t.symbols.less(leaf, _SCALAR_RANGE), self.t.symbols.less(-_SCALAR_RANGE, leaf)
        return False

    def _may_be_a_leaf(self, var: Var) -> bool:
        return not var.stop_gradient and not self.tensors[var].is_fresh and modes.records_gradients(self.t)

    # After it has run

    def _observe(self, node: Node, result: Any) -> Value:
        t = self.t
        predicted = self._predict(node, [tuple(leaf.shape) for leaf in leaves(result) if is_tensor(leaf)])
        shapes_by_id = {
            id(leaf): shape for leaf, shape in zip(filter(is_tensor, leaves(result)), predicted, strict=True)
        }
        known = {id(value.obj): value for value in self.tensors.values()}
        borrowed = self.rule.view and any(value.parts.borrowed for value in self.tensors.values())
        renames = {var: new for var in self.tensors if (new := self._changed(node, var, shapes_by_id))}
        node.renames = renames

        def wrap(obj: Any) -> tuple[Value, Any]:
            if type(obj) in (list, tuple):
                values, parts = zip(*map(wrap, obj), strict=True) if obj else ((), ())
                return (new_list if type(obj) is list else new_tuple)(t, values), type(obj)(parts)
            if not is_tensor(obj):
                return const(obj), None
            if id(obj) not in known:
                ref = TensorRef(self._var_of(obj, shapes_by_id[id(obj)]), borrowed)
                known[id(obj)] = Value(obj, ref, ref)
            return known[id(obj)], known[id(obj)].parts.var

        value, node.result = wrap(result)
        for var in node.writes:
            self.tensors[var].parts.fill = None
            t.tape.wrote_input |= self.tensors[var].parts.borrowed
        for var, new in renames.items():
            self.tensors[var].parts.var = new
            if not self.tensors[var].is_fresh:
                t.tape.wrote_input = True
                t.note_edit(self.tensors[var])
        if self.rule.view:
            for tensor in self.tensors.values():
                tensor.parts.fill = None  # it can now be changed under another name
        elif node.op == "full" and node.result.shape in ((), (1,)) and not isinstance(node.args[1], (Var, Symbol)):
            value.parts.fill = node.args[1]
        return value

    def _changed(self, node: Node, var: Var, new_shapes: Mapping[int, Shape]) -> Var | None:
        """A new name for an argument whose metadata the op has changed."""
        obj = self.tensors[var].obj
        if var not in node.writes and var.stop_gradient == stops_gradient(obj):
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

    def _predict(self, node: Node, observed: list[Shape]) -> list[Shape]:
        """The results' symbolic shapes; failing that, the observed ones, with the op's sizes made static."""
        symbols, rule = self.t.symbols, self.rule
        if not symbols.sources:
            return observed
        args, kwargs = node.args, tuple(node.kwargs.values())
        if rule.tensors == 0:
            args = map_leaves(self._fill_of, args)
        arguments = [self._fill_of(leaf) for leaf in leaves((node.args, kwargs))] + list(leaves((args, kwargs)))
        if not rule.sizes:
            self._make_static([leaf for leaf in arguments if isinstance(leaf, Poly)])
        if not any(isinstance(symbols.simplify(size), Poly) for size in _sizes_in(arguments)) and rule.shape:
            return observed
        try:
            predicted = self._apply_rule(node, args)
        except Exception as error:  # a rule that cannot cope costs speed, never correctness
            if asks_for_break(error):
                raise
            predicted = None
        if predicted is not None:
            # The rules leave out trailing results that do not depend on the sizes that they keep symbolic.
            extra = observed[len(predicted) :] if rule.shape is shapes.channel_norm else []
            predicted = [*predicted[: len(observed)], *extra]
            if [tuple(map(hint, shape)) for shape in predicted] == observed:
                return predicted
        self._make_static(arguments)
        return observed

    def _apply_rule(self, node: Node, args: tuple[Any, ...]) -> list[Shape] | None:
        if self.rule.shape is None:
            return None

        def simplify(leaf: Any) -> Any:
            return self.t.symbols.simplify(leaf) if isinstance(leaf, Poly) else leaf

        named = {
            _KEYWORD_ALIASES.get(k, k): map_leaves(simplify, v)
            for k, v in node.kwargs.items()
            if k not in ("name", "out")
        }
        found = self.rule.shape(self.t.symbols, *map_leaves(simplify, args), **named)
        return found if isinstance(found, list) else [found]

    def _make_static(self, arguments: Sequence[Any]) -> None:
        for size in _sizes_in(arguments):
            self.t.symbols.static(size)
        for leaf in arguments:
            if isinstance(leaf, Symbol):
                self.t.symbols.fix_float(leaf)


def _sizes_in(arguments: Sequence[Any]) -> Iterator[Any]:
    for leaf in arguments:
        if isinstance(leaf, Poly):
            yield leaf
        elif isinstance(leaf, (Var, Opaque)):
            yield from leaf.shape
