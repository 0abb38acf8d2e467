"""The nodes of a call and its result, and running them again on other tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import paddle

from sot_executor.base import threads
from sot_executor.base.locations import Location
from sot_executor.capture.recording.operands import tensor_ref
from sot_executor.capture.summaries.reads import Answers, Reads
from sot_executor.capture.summaries.signatures import UnsuitedError, type_of
from sot_executor.capture.trace.sequences import new_list, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef, Value, const
from sot_executor.capture.vm.locations import user_location
from sot_executor.graph import Node, Opaque, Poly, Symbol, Var
from sot_executor.graph.ir import leaves, map_leaves, tensors_in
from sot_executor.graph.sizes import hint
from sot_executor.ops import OPS, traits_of
from sot_executor.ops.autograd import GRAD
from sot_executor.ops.frozen import LEND
from sot_executor.ops.registry import ask
from sot_executor.weights.loans import Weight
from sot_guards import Constant


class Ops:
    """`result` nests tuples and lists around `Var`s and `Constant`s. `site` is the location of the call itself."""

    def __init__(self, nodes: Sequence[Node], result: Any, site: Location | None) -> None:
        self._nodes, self._result, self._site = nodes, result, site
        self._given: dict[Var, int] = {}  # by the numbers of `Reads`
        self._shared: list[Var] = []  # inputs of the graph
        self._made: dict[Var, int] = {}
        self._dead_after: list[list[Var]] = [[] for _ in nodes]

    def resolve(self, t: Trace, parameters: Sequence[Var | None], reads: Reads) -> Hashable:
        """Find where each tensor comes from. Gives an outline, which is equal for calls that do the same."""
        self._given = {var: number for number, var in enumerate(parameters) if var}
        last_use: dict[Var, int] = {}

        def outline(leaf: object) -> Hashable:
            if isinstance(leaf, Var):
                return self._outline_of(t, leaf, reads)
            if isinstance(leaf, Opaque) and not reads.is_shared(t.tape.inputs[leaf].origin):
                raise UnsuitedError
            return t.symbols.simplify(leaf) if isinstance(leaf, Poly) else leaf

        outlines = []
        for position, node in enumerate(self._nodes):
            names = [leaf for leaf in leaves([*node.args, *node.kwargs.values()]) if isinstance(leaf, _NAMES)]
            operands, results = tensors_in(names), tensors_in(node.result)
            if not _is_repeatable(node) or (_all_stop_gradients(operands) and not _all_stop_gradients(results)):
                raise UnsuitedError
            if ask(traits_of(node).by_strides, node.arguments) and node.arguments["x"] in parameters:
                raise UnsuitedError  # in another call it may be a view
            used = tuple(map(outline, names))
            for var in results:
                if var not in operands:
                    self._made[var] = len(self._made)
            outlines.append((node.op, used, tuple((outline(var), type_of(t, var)) for var in results)))
            last_use |= dict.fromkeys([*operands, *results], position)
        returned = tensors_in(self._result)
        if any(node.op == LEND and node.result in returned for node in self._nodes):
            raise UnsuitedError
        for var, position in last_use.items():
            if var in self._made and var not in returned:
                self._dead_after[position].append(var)
        return tuple(outlines), repr(map_leaves(type, self._result)), tuple(map(outline, leaves(self._result)))

    def _outline_of(self, t: Trace, var: Var, reads: Reads) -> Hashable:
        if var in self._made:
            return "made", self._made[var]
        if var not in self._given:
            if var not in t.tape.inputs:
                raise UnsuitedError
            if (number := reads.number_of(t.tape.inputs[var].source)) is None:
                self._shared.append(var)
                return var
            self._given[var] = number
        return "given", self._given[var], type_of(t, var)

    def repeat(self, t: Trace, answers: Answers) -> Value | None:
        """None if that fails, so that the interpreted call meets the error. The ops are pure, so it does no harm."""
        tensors = {var: answers.values[number] for var, number in self._given.items()}
        tensors |= {var: t.tape.inputs[var] for var in self._shared}
        draws, is_alone = any(node.random for node in self._nodes), not threads.program_has_several()
        if draws and not is_alone and any(node.fallible for node in self._nodes):
            return None  # other threads share the generator, so it could not be rewound
        if any(weight in t.tape.lent for weight in answers.weights.values()):
            return None
        generators = paddle.get_rng_state() if draws and is_alone else None
        try:
            names = {var: tensor_ref(t, tensor).var for var, tensor in tensors.items()}
            if any(type_of(t, old) != type_of(t, new) for old, new in names.items()):
                return None
            objects = self._run(t, {var: tensor.obj for var, tensor in tensors.items()}, answers.weights)
        except Exception:
            if generators:
                paddle.set_rng_state(generators)
            return None
        self._record(t, names, answers.weights)

        def value_of(part: Any) -> Value:
            if type(part) in (tuple, list):
                return (new_tuple if type(part) is tuple else new_list)(t, map(value_of, part))
            if isinstance(part, Constant):
                return const(part.value)
            if part not in tensors:
                ref = TensorRef(names[part], borrowed=bool(t.tape.inputs_behind([names[part]])))
                tensors[part] = Value(objects.pop(part), ref, ref)
            return tensors[part]

        try:
            return value_of(self._result)
        finally:
            tensors.clear()  # `value_of` refers to itself, and the collector is paused

    def _run(self, t: Trace, objects: dict[Var, Any], weights: Mapping[Weight, Weight]) -> dict[Var, Any]:
        def real(leaf: Any) -> Any:
            if (kind := type(leaf)) is Var:
                return objects[leaf]
            if kind is Opaque or kind is Weight:
                return t.tape.inputs[leaf].obj if kind is Opaque else weights[leaf]
            return hint(leaf) if kind is Poly else leaf.hint if kind is Symbol else leaf

        for node, dead in zip(self._nodes, self._dead_after, strict=True):
            kwargs = {name: map_leaves(real, arg) for name, arg in node.kwargs.items()}
            pairs = zip(leaves(node.result), leaves(node.target(*map_leaves(real, node.args), **kwargs)), strict=True)
            objects |= [(var, tensor) for var, tensor in pairs if var]
            for var in dead:
                del objects[var]
        return objects

    def _record(self, t: Trace, names: dict[Var, Var], weights: Mapping[Weight, Weight]) -> None:
        tape, site = t.tape, user_location(t.frames)
        names |= {old: tape.var(old.dtype, old.shape, old.stop_gradient, old.device, old.layout) for old in self._made}
        tape.contents |= {names[old]: tape.contents[old] for old in self._made if old in tape.contents}

        def renamed(leaf: Any) -> Any:
            return names[leaf] if type(leaf) is Var else weights[leaf] if type(leaf) is Weight else leaf

        for old in self._nodes:
            node = old.with_leaves(renamed)
            node.location = site if old.location == self._site else old.location
            tape.nodes.append(node)
            if traits_of(node).view:
                operands = tensors_in([*node.args, *node.kwargs.values()])
                for var in set(node.results()).difference(operands):
                    tape.note_view(var, operands)


_NAMES = (Var, Opaque, Poly, Symbol)


def _is_repeatable(node: Node) -> bool:
    if (op := OPS.get(node.op)) is None:
        return node.op == LEND
    is_plain = not (op.compacts or op.custom_gradient or op.changes_gradients or node.op == GRAD)
    return is_plain and not (node.writes or node.renames or node.by_strides)


def _all_stop_gradients(some: Sequence[Var]) -> bool:
    return all(var.stop_gradient for var in some)
