"""The graph while it is being recorded."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

from sot_executor.capture.trace.data_sizes import CHECK, COMPUTE
from sot_executor.capture.trace.symbols import Symbols
from sot_executor.capture.trace.value import Value
from sot_executor.graph import FunctionGraph, Input, Node, Opaque, Poly, Size, Symbol, Var
from sot_executor.graph.ir import Layout, inputs_of, leaves
from sot_executor.ops.frozen import with_constant_weights
from sot_guards import Source


@dataclasses.dataclass(frozen=True, slots=True)
class Contents:
    """What determines the data of a tensor that depends on no input's data."""

    symbols: frozenset[Symbol]
    sizes: list[Size] | None  # the elements, if they are a few ints


@dataclasses.dataclass(slots=True)
class Slot:
    """Where a leaf keeps its gradient."""

    gradient: Value | None = None
    state: int = 0  # see `paddle_abi.engine`
    was_absent: bool = False  # its state was 0 until a backward pass of this graph


class Tape:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[Var | Opaque, Value] = {}
        self.modes: dict[str, Any] = {}  # those that have been read or set, as they are now
        self.contents: dict[Var | Opaque, Contents] = {}
        self.own_arrays: set[Source] = set()  # those that no array from outside went into
        self.serial = 0  # for telling apart equal calls that the guards make
        self.slots: dict[object, Slot] = {}  # from when the graph first changes one
        self.given_states: dict[Value, int] = {}  # of the inputs among their leaves, before the call
        self.leaves_by_node: dict[object, Value] = {}
        self.new_leaves: weakref.WeakValueDictionary[Var, Value] = weakref.WeakValueDictionary()
        self.lent: weakref.WeakValueDictionary[object, Value] = weakref.WeakValueDictionary()  # by frozen weight
        self.has_lent = False
        self.read_gradient = False
        self.exposed_gradients: weakref.WeakSet[Value] = weakref.WeakSet()  # those that `.grad` has given
        self.wrote_input = False
        self.mutations = 0  # the nodes that change a tensor
        self.is_recomputed = False  # see `FunctionGraph`
        self.reshaped: list[Var] = []  # those whose shape or dtype an op has changed in place
        self._first_modes: dict[str, Any] = {}
        self._vars: list[Var] = []
        self._bases: dict[Var, frozenset[Var]] = {}

    def var(self, dtype: str, shape: Iterable[Size], stop_gradient: bool, device: str, layout: Layout = ()) -> Var:
        self._vars.append(Var(f"t{len(self._vars)}", dtype, tuple(shape), stop_gradient, device, layout))
        return self._vars[-1]

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def set_mode(self, node: Node, affects_ops: bool) -> None:
        """Of a mode that no op looks at, the graph keeps only the net change."""
        first = self._first_modes.setdefault(node.op, self.modes[node.op])
        if not affects_ops and self.modes[node.op] != first:
            del self.nodes[next(at for at in reversed(range(len(self.nodes))) if self.nodes[at].op == node.op)]
        self.modes[node.op] = node.arguments["setting"]
        if affects_ops or self.modes[node.op] != first:
            self.nodes.append(node)

    def note_view(self, var: Var, viewed: Iterable[Var]) -> None:
        """`var` may share the storage of any of `viewed`."""
        if bases := frozenset().union(*map(self._bases_of, viewed)):
            self._bases[var] = bases

    def is_view(self, var: Var) -> bool:
        return var in self._bases

    def may_overlap(self, name: Var | Opaque, others: Iterable[Var]) -> bool:
        """For a tensor that the graph made. Inputs may overlap one another besides."""
        return isinstance(name, Var) and any(self._bases_of(name) & self._bases_of(other) for other in others)

    def inputs_behind(self, some: Iterable[Var]) -> list[Value]:
        """The inputs whose storage these may share."""
        bases = sorted({base for var in some for base in self._bases_of(var)}, key=str)
        return [self.inputs[base] for base in bases if base in self.inputs]

    def _bases_of(self, var: Var) -> frozenset[Var]:
        return self._bases.get(var) or frozenset([var])

    def opaque(self, value: Value, shape: Iterable[Size] = ()) -> Opaque:
        if value.parts is None:
            value.parts = Opaque(f"o{len(self.inputs)}", type(value.obj).__name__, tuple(shape))
            value.parts.dtype = value.obj.dtype.name if value.parts.kind == "ndarray" else ""
            self.inputs[value.parts] = value
        name: Opaque = value.parts
        return name

    def graph(self, outputs: list[Var], symbols: Symbols, name: str) -> tuple[FunctionGraph, list[Source], list[Any]]:
        """The finished graph, with the source of each input and the object that this call had."""

        def simplify(leaf: Any) -> Any:
            return symbols.simplify(leaf) if isinstance(leaf, Poly) else leaf

        nodes = with_constant_weights(self.nodes, outputs, self._bases_of)
        if symbols.exist:
            for var in self._vars:
                var.shape = tuple(map(symbols.simplify, var.shape))
            nodes = [node if node.op in (COMPUTE, CHECK) else node.with_leaves(simplify) for node in nodes]
        used: set[Input] = {name for node in nodes for name in (*node.operands(), *node.results())}
        sizes = {size for var in used if isinstance(var, Var) for size in var.shape}
        sizes.update(leaf for node in nodes for leaf in leaves([*node.arguments.values()]) if isinstance(leaf, Poly))
        used.update(symbol for size in sizes for symbol in inputs_of(size))
        objects = {name: value for name, value in self.inputs.items() if name in used}
        numbers: list[Symbol] = [symbol for symbol in symbols.sources if symbol in used]
        sources = [*(value.source for value in objects.values()), *map(symbols.sources.__getitem__, numbers)]
        examples = [*(value.obj for value in objects.values()), *(symbol.hint for symbol in numbers)]
        return FunctionGraph([*objects, *numbers], nodes, outputs, name, self.is_recomputed), sources, examples
