"""Regions whose nodes autograd would record, and the pieces that their backward pass is cut into.

A piece is the part of the history that only one tensor's gradient passes through, so it can be one node of
Paddle's graph. Cutting at every tensor that leaves the region, and wherever two such tensors share a past, gives
each piece the very edges that eager's nodes have together.
"""

from __future__ import annotations

import dataclasses
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from sot_executor.backends.native.aliases import Alias, Storage
from sot_executor.backends.native.regions import Builder, Region, Uses
from sot_executor.backends.native.rules import RULES
from sot_executor.backends.native.rules.context import Context, Lowered, View, need
from sot_executor.backends.native.rules.registry import DERIVATIVES, OWN_RULES, Rule
from sot_executor.backends.native.training.calls import Call, listed
from sot_executor.graph import Node, Var
from sot_executor.graph.ir import map_leaves
from sot_executor.ops.gradients import GRAD
from sot_kernels import Size, Value, ops
from sot_kernels.autodiff import Step, differentiate, history, record


@dataclass(frozen=True)
class Piece:
    root: Var
    sources: list[Var]
    steps: list[Step]  # the root's first


@dataclass(frozen=True)
class TrainingRegion(Region):
    pieces: list[Piece]  # oldest first
    steps: Mapping[Var, Step]
    origins: Mapping[Step, Node]
    kept: Mapping[Step, Sequence[Step]]  # what Paddle's node for each step would keep
    forgotten: Mapping[Step, Step]  # an operand that counts as ones in a pass that does not need its gradient
    aliases: Mapping[Step, Alias]
    exposed: Mapping[Storage, Var]  # memory that other code can write: the inputs', and the outputs'
    extras: Mapping[Node, Sequence[Node]]  # what Paddle does in a node's place, once the program has run
    hint: Callable[[Size], int]


class TrainingBuilder(Builder):
    rules: Mapping[str, Rule] = ChainMap(OWN_RULES, RULES)

    def __init__(self, hint: Callable[[Size], int], used: Uses) -> None:
        super().__init__(hint, used)
        self._steps: dict[Var, Step] = {}
        self._used_up: dict[Var, Step] = {}  # by a backward pass
        self._extras: defaultdict[Node, list[Node]] = defaultdict(list)
        self._origins: dict[Step, Node] = {}
        self._kept: dict[Step, list[Step]] = {}
        self._forgotten: dict[Step, Step] = {}
        self._pinned: set[Storage] = set()  # a write to these would change what the backward pass does

    def _add(self, node: Node, grad_enabled: bool) -> None:
        if node.op == GRAD:
            self._add_gradients(node, *node.args[:3])
            return
        rule = self.rules.get(node.op)
        if rule and not (rule.in_place or rule.updates) and not all(var.stop_gradient for var in node.results()):
            need(grad_enabled and node.op in DERIVATIVES)
        super()._add(node, grad_enabled)

    def _accepts(self, result: Var) -> bool:
        return True

    def _release(self, storages: Sequence[Storage]) -> None:
        need(self._pinned.isdisjoint(storages))

    def _define(self, context: Context, node: Node, results: Sequence[Var], lowered: Lowered) -> None:
        given = listed(lowered)
        # A rule for an op that also writes gives the new contents last.
        given, contents = given[: len(given) - len(node.writes)], given[len(given) - len(node.writes) :]
        targets = [self._aliases[var] for var in node.writes]
        storages = {alias.storage for alias in targets}
        need(len(storages) == len(targets) and not storages & self._pinned)
        need(all(alias.parent is None and not alias.storage.maybe_copied for alias in targets))
        steps, kept = ({}, {}) if results[0].stop_gradient else self._record(context, node, results, given)

        super()._define(context, node, results, cast(Lowered, given))
        for alias, value in zip(targets, contents, strict=True):
            assert isinstance(value, Value)
            alias.write(value, versioned=False)
        self._commit(node, steps, kept)

    def _add_gradients(self, node: Node, inputs: Sequence[Var], outputs: Sequence[Var], seeds: Sequence[Var]) -> None:
        need(all(var in self._steps and var not in outputs for var in inputs))
        need(all(var in self._steps and self._steps[var].edges for var in outputs))
        need(all((seed.dtype, seed.shape) == (y.dtype, y.shape) for seed, y in zip(seeds, outputs, strict=False)))
        steps, roots = {var: self._step(var) for var in seeds}, [self._steps[var] for var in outputs]
        starts = [steps[var] for var in seeds] or [Step(ops.const(1, *y.value.type), varies=False) for y in roots]
        found = differentiate(list(zip(roots, starts, strict=True)), [self._steps[var] for var in inputs])
        results: dict[Var, Step] = {}
        for var, step in zip(node.result, found, strict=True):
            need((var is None) == (step is None))
            if step is not None:
                need(var.stop_gradient or (step.varies and step not in results.values()))
                results[var] = Step(step.value, varies=False) if var.stop_gradient else step
        # The nodes of gradients keep what the nodes that they came from keep.
        held = {*starts[: len(seeds)], *(x for some in self._kept.values() for x in some)}
        fresh = [step for step in history(results.values()) if step.edges and step not in self._kept]
        self._aliases |= {var: Alias(Storage(var, step.value)) for var, step in results.items()}
        self._commit(node, steps | results, {step: [x for x in step.operands if x in held] for step in fresh})

    def _step(self, var: Var) -> Step:
        return self._steps.get(var) or Step(cast(Value, self._argument(var)), not var.stop_gradient)

    def _forget_steps(self) -> None:
        self._used_up |= self._steps
        self._steps.clear()
        self._pinned.clear()

    def _commit(self, node: Node, steps: Mapping[Var, Step], kept: Mapping[Step, list[Step]]) -> None:
        self._steps |= steps
        self._kept |= kept
        self._origins |= dict.fromkeys(kept, node)
        self._pinned.update(self._aliases[var].storage for var in steps)

    def _record(
        self, context: Context, node: Node, results: Sequence[Var], given: Sequence[Value | View]
    ) -> tuple[dict[Var, Step], dict[Step, list[Step]]]:
        """The steps of the node's operands and results. Nothing changes yet, since the node may still be refused."""
        names = [name for name in node.operands() if isinstance(name, Var)]
        steps = {var: self._step(var) for var in names}
        operands = [steps[var] for var in names]
        need(any(step.varies for step in operands))
        kept = {}
        for position, (var, item) in enumerate(zip(results, given, strict=False)):
            if var not in self._used:
                continue
            call = Call(self, context, node, position, operands)
            need(call.is_sound())
            step = record(item.read(operands[0].value) if isinstance(item, View) else item, operands, call.derivative)
            # Paddle would give a gradient, if only of zeros, where we have none.
            need(len(step.edges) == sum(operand.varies for operand in operands))
            need(step.value.is_float and not var.stop_gradient)
            steps[var], kept[step] = step, call.kept(step)
            if (at := call.forgotten()) is not None and operands[at].varies:
                self._forgotten[step] = operands[at]
        return steps, kept

    def arguments(self, node: Node, tensors: Sequence[Value]) -> tuple[Sequence[object], dict[str, object]]:
        """As a rule takes them, but with these values for the tensors."""
        remaining = iter(tensors)
        args, values = map_leaves(
            lambda leaf: next(remaining) if isinstance(leaf, Var) else self._argument(leaf),
            (node.args, tuple(node.kwargs.values())),
        )
        return args, dict(zip(node.kwargs, values, strict=True))

    def finish(self, escapes: Callable[[Var], bool]) -> Iterator[Region | Node]:
        for part in super().finish(escapes):
            yield self._with_pieces(part) if isinstance(part, Region) else part

    def _with_pieces(self, region: Region) -> Region:
        steps = dict(self._steps)
        roots = {steps[var] for var in region.outputs if var in steps and steps[var].edges}
        if not (roots or self._extras) and all(node.op != GRAD for node in region.nodes):
            return region
        views = [node for node in region.afterwards if not node.stateful]
        made_by_paddle = {steps[var] for node in views for var in node.results() if var in steps}
        names = {step: var for var, step in steps.items()}
        pieces = []
        for members, sources in _cut(roots, made_by_paddle):
            root = members[0]
            if root not in names:  # a gradient on its way, which the graph has no name for
                names[root] = Var(f"gradient{root.serial}_", root.value.dtype, (), stop_gradient=False)
                steps[names[root]] = root
            pieces.append(Piece(names[root], [names[step] for step in sources], members))
        hidden = [piece.root for piece in pieces if steps[piece.root] not in roots]
        outputs = [*region.program.outputs, *(steps[var].value for var in hidden)]
        fields: dict[str, Any] = vars(region) | {
            "program": dataclasses.replace(region.program, outputs=outputs),
            "outputs": [*region.outputs, *hidden],
        }
        storages = {self._aliases[var].storage: var for var in (*region.tensors, *region.outputs)}
        return TrainingRegion(
            **fields,
            pieces=pieces,
            steps=self._used_up | steps,
            origins=self._origins,
            kept=self._kept,
            forgotten=self._forgotten,
            aliases={step: self._aliases[var] for var, step in self._steps.items()},
            exposed=storages,
            extras=self._extras,
            hint=self._hint,
        )


def _cut(roots: set[Step], ends: set[Step]) -> list[tuple[list[Step], list[Step]]]:
    """The steps and the sources of each piece."""
    readers: defaultdict[Step, dict[Step, None]] = defaultdict(dict)  # the pieces that pass a step a gradient
    members: defaultdict[Step, list[Step]] = defaultdict(list)
    sources: defaultdict[Step, list[Step]] = defaultdict(list)
    for step in history(roots, ends):
        is_inside = bool(step.edges) and step not in ends
        owner = step if step in roots or len(readers[step]) > 1 or not is_inside else next(iter(readers[step]))
        for reader in readers[step] if owner is step else ():
            sources[reader].append(step)
        if is_inside:
            members[owner].append(step)
            for operand, _ in step.edges:
                readers[operand][owner] = None
    return [(members[root], sources[root]) for root in reversed(members)]
