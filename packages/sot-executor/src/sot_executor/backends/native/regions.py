"""Cutting a graph into regions that become programs, and nodes that are replayed between them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from sot_executor.backends.native.aliases import Alias, Storage
from sot_executor.backends.native.rules import RULES
from sot_executor.backends.native.rules.context import Context, Float, Lowered, UnsupportedError, View, need
from sot_executor.backends.native.rules.registry import Rule
from sot_executor.graph import FunctionGraph, Node, Poly, Symbol, Var
from sot_executor.graph.ir import map_leaves
from sot_kernels import Dim, IRError, Program, Size, Value, dim, param

GRAD_MODE = "set_grad_enabled"
_LONGEST_VIEW_CHAIN = 32  # bounds the recursion through aliases


@dataclass(frozen=True)
class Region:
    nodes: list[Node]
    escaping: list[Var]  # what the nodes define for the rest of the graph
    program: Program
    numbers: list[Symbol]  # the program's first parameters
    tensors: list[Var]  # and the rest
    outputs: list[Var]
    versions: dict[Var, int]  # how many times eager code would have written each input or output
    afterwards: list[Node]  # changes of mode, and views that escape: only Paddle can make those


class Uses:
    """Where a graph last needs each name."""

    def __init__(self, graph: FunctionGraph) -> None:
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._last = {name: position for node, position in self._positions.items() for name in node.operands()}
        self._last.update(dict.fromkeys(graph.outputs, len(graph.nodes)))

    def __contains__(self, var: Var) -> bool:
        return var in self._last

    def from_position(self, position: int) -> Callable[[Var], bool]:
        return lambda var: self._last.get(var, -1) >= position

    def after(self, node: Node) -> Callable[[Var], bool]:
        return self.from_position(self._positions[node] + 1)


def size_hints(graph: FunctionGraph) -> Callable[[Size], int]:
    """From a size to its value when the graph was traced."""
    hints = {name.name: int(name.hint) for name in graph.inputs if isinstance(name, Symbol) and type(name.hint) is int}
    return lambda size: size.resolve(hints) if isinstance(size, Dim) else size


def partition(graph: FunctionGraph, grad_enabled: bool, kind: type[Builder] | None = None) -> Iterator[Region | Node]:
    kind, hint, uses = kind or Builder, size_hints(graph), Uses(graph)

    def close(position: int) -> Iterator[Region | Node]:
        return builder.finish(uses.from_position(position))

    builder = kind(hint, uses)
    for position, node in enumerate(graph.nodes):
        if node.stateful:  # `auto_cast` leaves the CPU's ops alone
            grad_enabled = node.args[0] is not False if node.op == GRAD_MODE else grad_enabled
            builder.nodes.append(node)
        elif builder.try_add(node, grad_enabled):
            continue
        elif builder.can_wait_for(node):
            yield node
        else:
            yield from close(position)
            builder = kind(hint, uses)
            # What stood in the way may have been a view in the old region, which is a real tensor by now.
            if not (node.writes and builder.try_add(node, grad_enabled)):
                yield node
    yield from close(len(graph.nodes))


class Builder:
    """Takes nodes that need no gradient, one at a time."""

    rules: Mapping[str, Rule] = RULES

    def __init__(self, hint: Callable[[Size], int], used: Uses) -> None:
        self.nodes: list[Node] = []
        self._hint, self._used = hint, used
        self._aliases: dict[Var, Alias] = {}
        self._tensors: dict[Var, Value] = {}
        self._numbers: dict[Symbol, Value] = {}
        self._checks: list[Value] = []
        self._nonnegative: dict[Dim, None] = {}

    def try_add(self, node: Node, grad_enabled: bool) -> bool:
        known = len(self._tensors)
        try:
            self._add(node, grad_enabled)
        except (UnsupportedError, IRError):
            for var in list(self._tensors)[known:]:
                del self._tensors[var], self._aliases[var]
            return False
        self.nodes.append(node)
        return True

    def can_wait_for(self, node: Node) -> bool:
        """Whether a node that is left to replay may run before the region, and so need not end it.

        No region draws a random number, so draws keep their order.
        """
        operands = [name for name in node.operands() if isinstance(name, Var)]
        return (
            not (node.writes or node.renames)
            and all(var.stop_gradient and var.device == "cpu" for var in (*operands, *node.results()))
            and all(var in self._tensors or var not in self._aliases for var in operands)
            and not (operands and any(earlier.writes for earlier in self.nodes))
        )

    def _add(self, node: Node, grad_enabled: bool) -> None:
        need(node.op in self.rules and not node.renames and not node.by_strides)
        rule = self.rules[node.op]
        operands = [name for name in node.operands() if isinstance(name, Var)]
        results = operands[:1] if rule.in_place else list(node.results())
        need(bool(results) and all(var.device == "cpu" for var in (*operands, *results)))
        if rule.in_place:
            need(not grad_enabled or all(var.stop_gradient for var in operands))
            need(all(var is operands[0] for var in node.results()))
        elif rule.updates:
            need(not grad_enabled and all(var in node.writes for var in results))
        else:
            need(self._accepts(results[0]) and results[0] not in operands)

        observed = param(results[0].dtype, _shape(results[0]))  # raises for a type that the IR lacks
        context = Context(observed.dtype, observed.shape, self._hint)
        args, values = map_leaves(self._argument, (node.args, tuple(node.kwargs.values())))
        lowered = rule(context, args, dict(zip(node.kwargs, values, strict=True)))
        if rule.in_place:
            self._overwrite(context, operands, lowered)
        elif rule.updates:
            self._update(node.writes, cast(Sequence[Value], lowered), operands)
        else:
            self._define(context, node, results, lowered)
        self._checks += context.checks
        self._nonnegative.update(dict.fromkeys(context.nonnegative))

    def _accepts(self, result: Var) -> bool:
        return result.stop_gradient

    def _overwrite(self, context: Context, operands: Sequence[Var], value: Lowered) -> None:
        assert isinstance(value, Value)
        target, *others = (self._aliases[var] for var in operands)
        # Paddle's kernels read an overlapping operand while they write it, with results that depend on their order.
        need(all(other.storage is not target.storage for other in others))
        _confirm(context, value, operands[0])
        self._release([target.storage])
        target.write(value)

    def _update(self, targets: Sequence[Var], contents: Sequence[Value], operands: Sequence[Var]) -> None:
        """Writes that autograd does not notice."""
        aliases, shared = [self._aliases[var] for var in targets], [self._aliases[var].storage for var in operands]
        need(all(shared.count(x.storage) == 1 and x.parent is None and not x.storage.maybe_copied for x in aliases))
        need([value.type for value in contents] == [alias.read().type for alias in aliases])
        self._release([alias.storage for alias in aliases])
        for alias, value in zip(aliases, contents, strict=True):
            alias.write(value, versioned=False)

    def _release(self, storages: Sequence[Storage]) -> None:
        """Raises if these may not be written."""

    def _define(self, context: Context, node: Node, results: Sequence[Var], lowered: Lowered) -> None:
        given = [lowered] if isinstance(lowered, (Value, View)) else lowered
        extras = set(results[len(given) :]).difference(node.operands())
        need(len(given) <= len(results) and not any(var in self._used for var in extras))
        defined = {}
        for var, item in zip(results, given, strict=False):
            if isinstance(item, View):
                source = self._aliases[node.args[0]]
                need(len(source.lineage()) < _LONGEST_VIEW_CHAIN)
                defined[var] = source.viewed(item, node)
            else:
                defined[var] = Alias(Storage(var, item))
            _confirm(context, defined[var].read(), var)
        self._aliases.update(defined)

    def _argument(self, leaf: object) -> object:
        if isinstance(leaf, Var):
            if leaf not in self._aliases:
                self._tensors[leaf] = param(leaf.dtype, _shape(leaf))
                self._aliases[leaf] = Alias(Storage(leaf, self._tensors[leaf]))
            return self._aliases[leaf].read()
        if isinstance(leaf, Symbol):
            if isinstance(leaf.hint, int):
                return dim(leaf.name)
            return Float(self._numbers.setdefault(leaf, param("float64", ())))
        return _size(leaf) if isinstance(leaf, Poly) else leaf

    def finish(self, escapes: Callable[[Var], bool]) -> Iterator[Region | Node]:
        escaping = [var for var in self._aliases if var not in self._tensors and escapes(var)]
        sharers: dict[Storage, list[Var]] = {}
        for var in escaping:
            sharers.setdefault(self._aliases[var].storage, []).append(var)
        outputs: list[Var] = []
        views: set[Node] = set()
        for storage, members in sharers.items():
            is_input = storage.var in self._tensors
            if not is_input and len(members) == 1 and self._aliases[members[0]].is_dense:
                outputs += members  # nothing can tell that this one was a view
            else:
                outputs += [] if is_input else [storage.var]
                views.update(node for var in members for node in self._aliases[var].lineage())

        storages = {var: self._aliases[var].storage for var in (*self._tensors, *outputs)}
        updates = {value: storages[var].contents for var, value in self._tensors.items() if storages[var].is_written}
        afterwards = without_idle_modes([node for node in self.nodes if node in views or node.stateful])
        if not (outputs or updates or self._checks):
            yield from self.nodes
            return
        program = Program(
            [*self._numbers.values(), *self._tensors.values()],
            [self._aliases[var].read() for var in outputs],
            updates,
            self._checks,
            list(self._nonnegative),
        )
        versions = {var: storage.versions for var, storage in storages.items() if storage.versions}
        yield Region(
            self.nodes, escaping, program, list(self._numbers), list(self._tensors), outputs, versions, afterwards
        )


def _confirm(context: Context, value: Value, var: Var) -> None:
    """A rule that does not arrive at the observed type has misread the call."""
    need(value.dtype == var.dtype and len(value.shape) == len(var.shape))
    for ours, observed in zip(value.shape, _shape(var), strict=True):
        need(ours == observed or (context.at_most(ours, observed) and context.at_most(observed, ours)))


def without_idle_modes(nodes: Sequence[Node]) -> list[Node]:
    """Of the changes to one mode that have no op between them, only the last matters."""
    runs = itertools.groupby(nodes, lambda node: node.stateful)
    return [
        node for are_modes, run in runs for node in ({node.op: node for node in run}.values() if are_modes else run)
    ]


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
