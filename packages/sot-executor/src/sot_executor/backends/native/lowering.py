"""Spelling the nodes of one region as values of the kernel IR."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from sot_executor.backends.native.aliases import Alias, Storage
from sot_executor.backends.native.rules import RULES
from sot_executor.backends.native.rules.context import Context, Float, Lowered, View, need
from sot_executor.graph import FunctionGraph, Node, Poly, Symbol, Var
from sot_executor.graph.ir import map_leaves
from sot_executor.weights.packed import value_of
from sot_executor.weights.stored import Stored
from sot_kernels import Dim, Size, Value, dim, param

_CHEAP_TO_COPY = 1 << 12  # elements
_LONGEST_VIEW_CHAIN = 32  # bounds the recursion through aliases


class Liveness:
    """Where a graph last needs each tensor."""

    def __init__(self, graph: FunctionGraph) -> None:
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._last = {name: position for node, position in self._positions.items() for name in node.operands()}
        self._last.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
        self.sizes_from_data = {symbol for node in graph.nodes for symbol in node.sizes_from_data()}

    def is_used(self, var: Var) -> bool:
        return var in self._last

    def at(self, position: int) -> Callable[[Var], bool]:
        """Whether a tensor is needed by the node at `position`, or later."""
        return lambda var: self._last.get(var, -1) >= position

    def after(self, node: Node) -> Callable[[Var], bool]:
        return self.at(self._positions[node] + 1)


@dataclass(frozen=True)
class Call:
    """What a node does, before that is committed to the region."""

    node: Node
    context: Context
    items: Sequence[Value | View]  # the results, as the rule gave them
    results: dict[Var, Alias]
    writes: Sequence[tuple[Alias, Value]]
    bumps_version: bool


class Lowering:
    """The tensors of a region, and what each holds so far. A node that is declined raises, and changes nothing."""

    def __init__(self, graph: FunctionGraph, liveness: Liveness) -> None:
        self.liveness = liveness
        self.aliases: dict[Var, Alias] = {}
        self.tensors: dict[Var, Value] = {}  # the parameters of the region's program
        self.numbers: dict[Symbol, Value] = {}
        self.checks: list[Value] = []
        self.nonnegative: dict[Dim, None] = {}
        self.read_only: set[Storage] = set()  # a write to these would change what a backward pass does
        names = [*graph.inputs, *liveness.sizes_from_data]
        self._hints = {x.name: x.hint for x in names if isinstance(x, Symbol) and type(x.hint) is int}

    def hint(self, size: Size) -> int:
        """The value of a size when the graph was traced."""
        return size.resolve(self._hints) if isinstance(size, Dim) else size

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If a node is declined within this block, its operands do not become parameters."""
        known = len(self.tensors)
        try:
            yield
        except Exception:
            for var in list(self.tensors)[known:]:
                del self.tensors[var], self.aliases[var]
            raise

    def value(self, var: Var) -> Value:
        if var not in self.aliases:
            self.tensors[var] = param(var.dtype, _shape(var))
            self.aliases[var] = Alias(Storage(var, self.tensors[var]))
        return self.aliases[var].read()

    def define(self, var: Var, value: Value) -> None:
        self.aliases[var] = Alias(Storage(var, value))

    def arguments(self, node: Node, tensor: Callable[[Var], Value]) -> dict[str, object]:
        """As a rule takes them."""

        def convert(leaf: object) -> object:
            if isinstance(leaf, Symbol):
                is_size = isinstance(leaf.hint, int)
                return dim(leaf.name) if is_size else Float(self.numbers.setdefault(leaf, param("float64", ())))
            if isinstance(leaf, Stored):
                return value_of(leaf)
            return tensor(leaf) if isinstance(leaf, Var) else _size(leaf) if isinstance(leaf, Poly) else leaf

        return {name: map_leaves(convert, argument) for name, argument in node.arguments.items()}

    def lower(self, node: Node, grad_enabled: bool) -> Call:
        operands = tensors_of(node)
        need(all(var.device == "cpu" or 0 in var.shape for var in (*operands, *node.results())), "it is not on the CPU")
        need(not node.defines, "the size of its result depends on data")
        need(node.op in RULES, "the compiler has no rule for this op")
        need(not node.renames, "it changes the shape, the dtype or the `stop_gradient` of an argument")
        need(not node.by_strides, "its result depends on the strides of an argument")
        rule = RULES[node.op]
        results = operands[:1] if rule.in_place else list(node.results())
        need(bool(results), "it gives no tensor")
        if rule.in_place:
            need(not grad_enabled or all(x.stop_gradient for x in operands), "it writes to a tensor with a gradient")
            need(all(var is operands[0] for var in node.results()), "its result is not the tensor that it writes")
        elif rule.updates:
            need(not grad_enabled and all(x in node.writes for x in results), "it updates while gradients are recorded")
        else:
            need(results[0] not in operands, "it gives back its argument")

        observed = param(results[0].dtype, _shape(results[0]))  # raises for a type that the IR lacks
        context = Context(observed.dtype, observed.shape, self.hint)
        given = listed(rule.apply(context, self.arguments(node, self.value)))
        if rule.in_place:
            target, *others = (self.aliases[var] for var in operands)
            # Paddle's kernels read an overlapping operand while they write it, so their order decides the result.
            need(all(other.storage is not target.storage for other in others), "it reads the memory that it writes")
            self._require_writable([target])
            _confirm(context, value := cast(Value, given[0]), operands[0])
            return Call(node, context, (), {}, [(target, value)], bumps_version=True)
        count = len(given) - len(node.writes)  # the new contents of what it writes come last
        need(count > 0 or rule.updates, "it writes its result into another tensor")
        writes = self.updates(node.writes, cast(Sequence[Value], given[count:]), operands)
        defined = {} if rule.updates else self._results(context, node, given[:count])
        items = [item for item in given[:count] if item is not None]
        return Call(node, context, items, defined, writes, bumps_version=False)

    def commit(self, call: Call) -> None:
        for alias, value in call.writes:
            alias.write(value, call.bumps_version)
        self.aliases |= call.results
        self.checks += call.context.checks
        self.nonnegative |= dict.fromkeys(call.context.nonnegative)

    def updates(
        self, targets: Sequence[Var], contents: Sequence[Value], operands: Sequence[Var]
    ) -> list[tuple[Alias, Value]]:
        """Writes of whole tensors, as an optimizer makes them. These cannot fail."""
        aliases, storages = [self.aliases[x] for x in targets], [self.aliases[x].storage for x in operands]
        is_whole = all(storages.count(x.storage) == 1 and not (x.parent or x.storage.maybe_copied) for x in aliases)
        need(is_whole, "it updates a view, or a tensor that it is given twice")
        need([x.type for x in contents] == [x.read().type for x in aliases], "an update has another dtype or shape")
        self._require_writable(aliases)
        return list(zip(aliases, contents, strict=True))

    def _require_writable(self, aliases: Sequence[Alias]) -> None:
        need(self.read_only.isdisjoint(x.storage for x in aliases), "it overwrites what a backward pass will read")

    def _results(self, context: Context, node: Node, items: Sequence[Value | View | None]) -> dict[Var, Alias]:
        results = list(node.results())
        given = {var: item for var, item in zip(results, items, strict=False) if item is not None}
        left_out = set(results).difference(given, node.operands())
        is_complete = len(items) <= len(results) and not any(map(self.liveness.is_used, left_out))
        need(is_complete, "a further result of it is used, which the compiler does not compute")
        defined = {}
        if isinstance(weight := next(iter(node.arguments.values()), None), Stored):  # nothing writes its views
            given = {var: x.read(value_of(weight)) if isinstance(x, View) else x for var, x in given.items()}
        for var, item in given.items():
            if isinstance(item, View):
                source = self.aliases[tensors_of(node)[0]]
                need(len(source.lineage()) < _LONGEST_VIEW_CHAIN, "it ends a long chain of views")
                defined[var] = source.viewed(item, node)
            else:
                defined[var] = Alias(Storage(var, item))
            _confirm(context, defined[var].read(), var)
        return defined


def tensors_of(node: Node) -> list[Var]:
    return [name for name in node.operands() if isinstance(name, Var)]


def records_gradient(node: Node) -> bool:
    return any(not var.stop_gradient and var not in node.writes for var in node.results())


def listed(lowered: Lowered) -> Sequence[Value | View | None]:
    return [lowered] if isinstance(lowered, (Value, View)) else lowered


def _confirm(context: Context, value: Value, var: Var) -> None:
    """A rule that does not arrive at the observed type has misread the call."""
    sizes = zip(value.shape, _shape(var), strict=False)
    same = all(a == b or (context.at_most(a, b) and context.at_most(b, a)) for a, b in sizes)
    need(same and (value.dtype, len(value.shape)) == (var.dtype, len(var.shape)), "Paddle gives another dtype or shape")


def _shape(var: Var) -> tuple[Size, ...]:
    return tuple(_size(size) if isinstance(size, Poly) else size for size in var.shape)


@functools.lru_cache(256)
def _size(poly: Poly) -> Size:
    total: Size = 0
    for monomial, coefficient in poly.terms:
        term: Size = coefficient
        for symbol in monomial:
            term *= dim(symbol.name)
        total += term
    return total
