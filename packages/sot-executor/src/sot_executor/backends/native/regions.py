"""Partitioning a graph into regions that become programs, and nodes that are replayed between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sot_executor.backends.native.aliases import Storage
from sot_executor.backends.native.autograd.grad_nodes import GradNode, cut
from sot_executor.backends.native.autograd.tape import Tape
from sot_executor.backends.native.autograd.whole_step import WholeStep
from sot_executor.backends.native.lowering import Liveness, Lowering, records_gradient, tensors_of
from sot_executor.backends.native.rules.context import UnsupportedError, need
from sot_executor.graph import FunctionGraph, Node, Poly, Symbol, Var
from sot_executor.graph.ir import Layout
from sot_executor.graph.sizes import hint, product
from sot_executor.ops.autograd import BACKWARD, CLEAR, GRAD
from sot_executor.ops.modes import grad_enabled_after
from sot_kernels import IRError, Program
from sot_kernels.host import ORIGIN

_MOST_HOISTED_BYTES = 2 << 20


@dataclass(frozen=True)
class Region:
    nodes: list[Node]
    grad_enabled: bool  # as it begins
    escaping: list[Var]  # what the nodes define for the rest of the graph
    program: Program
    numbers: list[Symbol]  # the program's first parameters
    tensors: list[Var]  # and the rest
    outputs: list[Var]
    versions: dict[Var, int]  # how many times eager code would have written each input or output
    exposed: Mapping[Storage, int]  # memory that other code can write, with its place among the inputs and outputs
    # What Paddle does in the place of some nodes once the program has run: it changes modes, makes the views that
    # escape, and puts gradients in their leaves.
    epilogue: Mapping[Node, Sequence[Node]]
    tape: Tape
    grad_nodes: list[GradNode]

    @property
    def layouts(self) -> list[Layout]:
        return [var.layout for var in self.tensors]

    def afterwards(self) -> list[Node]:
        """The epilogue in the graph's order. Of changes to a mode with no op between them, only the last matters."""
        runs = itertools.groupby((x for node in self.nodes for x in self.epilogue.get(node, ())), lambda x: x.stateful)
        return [x for are_modes, run in runs for x in ({x.op: x for x in run}.values() if are_modes else run)]


class Replayed(NamedTuple):
    node: Node
    reason: str


def partition(graph: FunctionGraph, grad_enabled: bool, no_gradients: str = "") -> Iterator[Region | Replayed]:
    """If `no_gradients` gives a reason, whatever records or computes a gradient is replayed."""
    liveness = Liveness(graph)

    def begin() -> _Builder:
        return _Builder(Lowering(graph, liveness), grad_enabled, no_gradients)

    builder = begin()
    for position, node in enumerate(graph.nodes):
        if node.stateful:  # `auto_cast` leaves the CPU's ops alone
            grad_enabled = grad_enabled_after(node, grad_enabled)
            builder.nodes.append(node)
            continue
        if builder.is_full and records_gradient(node):
            yield from builder.finish(liveness.at(position))
            builder = begin()
        reason = builder.add(node, grad_enabled)
        if reason and (builder.is_full or not builder.hoist(node)):
            yield from builder.finish(liveness.at(position))
            builder = begin()
            if node.writes:  # what stood in the way may have been a view in the old region, which is a real tensor now
                reason = builder.add(node, grad_enabled) and reason
            else:
                builder.hoist(node)  # its results count towards the new region's
        if reason:
            yield Replayed(node, reason)
    yield from builder.finish(liveness.at(len(graph.nodes)))


class _Builder:
    def __init__(self, lowering: Lowering, grad_enabled: bool, no_gradients: str) -> None:
        self.nodes: list[Node] = []
        self._lowering, self._grad_enabled, self._no_gradients = lowering, grad_enabled, no_gradients
        self._tape = Tape(lowering)
        self._step = WholeStep(self._tape)
        self._autograd_calls: dict[str, Callable[..., None]] = {
            GRAD: self._tape.differentiate,
            BACKWARD: self._step.backward,
            CLEAR: self._step.clear,
        }
        self._has_written = False
        self._hoisted_bytes = 0

    def add(self, node: Node, grad_enabled: bool) -> str:
        """Take the node, or say why not."""
        token = ORIGIN.set((node.op, node.location))
        try:
            with self._lowering.attempt():
                self._add(node, grad_enabled)
        except (UnsupportedError, IRError) as error:
            return str(error) or "the compiler's rule declined these arguments"
        finally:
            ORIGIN.reset(token)
        self.nodes.append(node)
        self._has_written |= bool(node.writes)
        return ""

    def _add(self, node: Node, grad_enabled: bool) -> None:
        if node.op in self._autograd_calls:
            need(not self._no_gradients, self._no_gradients)
            self._autograd_calls[node.op](node, **node.arguments)
            return
        self._step.check(node)
        call = self._lowering.lower(node, grad_enabled)
        if not all(var.stop_gradient for var in call.results):
            need(not self._no_gradients, self._no_gradients)
            need(grad_enabled, "its result has a gradient though none are recorded")
            self._tape.record(call)
        self._lowering.commit(call)

    def hoist(self, node: Node) -> bool:
        """Let a replayed node run before the region if it can, so that it need not end the region.

        No region draws a random number, so draws keep their order.
        """
        operands, lowering = tensors_of(node), self._lowering
        is_independent = (
            not (node.writes or node.renames or (operands and self._has_written))
            and all(var.stop_gradient and var.device == "cpu" for var in (*operands, *node.results()))
            and all(var in lowering.tensors or var not in lowering.aliases for var in operands)
        )
        if is_independent:
            self._hoisted_bytes += sum(map(_bytes, node.results()))
        return is_independent

    @property
    def is_full(self) -> bool:
        """All that was hoisted is in memory at once, where eager code would have one turn of a loop at a time.

        While there is a tape, eager code keeps its tensors too, and the backward pass needs one region.
        """
        return self._hoisted_bytes >= _MOST_HOISTED_BYTES and not self._tape.steps

    def finish(self, is_live: Callable[[Var], bool]) -> Iterator[Region | Replayed]:
        lowering, aliases = self._lowering, self._lowering.aliases
        escaping = [x for x in aliases if x not in lowering.tensors and (is_live(x) or x in self._step.new_gradients)]
        outputs, views = self._outputs_for(escaping)
        storages = {var: aliases[var].storage for var in (*lowering.tensors, *outputs)}
        updates = {value: storages[x].contents for x, value in lowering.tensors.items() if storages[x].is_written}
        if not (outputs or updates or lowering.checks):
            reason = "it and the ops around it make only views, or nothing that is used"
            yield from (Replayed(node, reason) for node in self.nodes)
            return
        epilogue = self._step.epilogue(outputs)
        for node in self.nodes:
            if node.stateful or node in views:
                epilogue[node] = [node, *epilogue.get(node, ())]
        grad_nodes = cut(self._tape.steps, outputs, (var for node in views for var in node.results()))
        inner = {x.root: x.steps[0].value for x in grad_nodes if x.root not in outputs}  # pasts that outputs share
        program = Program(
            [*lowering.numbers.values(), *lowering.tensors.values()],
            [*(aliases[var].read() for var in outputs), *inner.values()],
            updates,
            lowering.checks,
            list(lowering.nonnegative),
        )
        yield Region(
            self.nodes,
            self._grad_enabled,
            escaping,
            program,
            list(lowering.numbers),
            list(lowering.tensors),
            [*outputs, *inner],
            {var: storage.versions for var, storage in storages.items() if storage.versions},
            {storage: position for position, storage in enumerate(storages.values())},
            epilogue,
            self._tape,
            grad_nodes,
        )

    def _outputs_for(self, escaping: Sequence[Var]) -> tuple[list[Var], set[Node]]:
        """The tensors that the program must give, and the nodes that make the other escaping ones as views."""
        aliases = self._lowering.aliases
        sharers: dict[Storage, list[Var]] = {}
        for var in escaping:
            sharers.setdefault(aliases[var].storage, []).append(var)
        outputs: list[Var] = []
        views: set[Node] = set()
        for storage, members in sharers.items():
            is_input = storage.var in self._lowering.tensors
            if not is_input and len(members) == 1 and aliases[members[0]].is_dense:
                outputs += members  # nothing can tell that this one was a view
            else:
                outputs += [] if is_input else [storage.var]
                views.update(node for var in members for node in aliases[var].lineage())
        return outputs, views


def _bytes(var: Var) -> int:
    """A tensor whose size varies may be much larger than when it was traced."""
    size = product(var.shape)
    traced = hint(size) * (1 if var.dtype == "bool" else 4)
    return max(traced, _MOST_HOISTED_BYTES // 2) if isinstance(size, Poly) else traced
