"""Compiling the forward and backward programs of a region, and running them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sot_executor.backends import bridge
from sot_executor.backends.bridge import Tensor
from sot_executor.backends.native.aliases import Alias
from sot_executor.backends.native.binding import Bound, bind_program, on_dense_copies
from sot_executor.backends.native.regions import Region, without_idle_modes
from sot_executor.backends.native.training import faults
from sot_executor.backends.native.training.builder import Piece, TrainingRegion
from sot_executor.backends.native.training.higher import Inputs, with_history
from sot_executor.graph import Node, Var
from sot_executor.ops import engine
from sot_kernels import Program, Value, ops, param
from sot_kernels.autodiff import Step, ancestors, backpropagate, history, split


def compile_training(region: TrainingRegion) -> tuple[Region, Bound]:
    """A region that can be written out like any other, and its forward call."""
    if not region.pieces:
        call = bind_program(region.program, len(region.numbers))
        return dataclasses.replace(region, afterwards=_afterwards(region, {})), call
    # Tensors that other code can write are read when the backward pass runs, exactly where Paddle would read them.
    live = {var: param(*value.type) for var, value in _visible(region).items()}
    seeds = [param(*piece.steps[0].value.type) for piece in region.pieces]
    asked = {operand: param("float64", ()) for operand in region.forgotten.values()}  # each is 1 or 0
    passes = [_backward_pass(region, *pair, live, asked) for pair in zip(region.pieces, seeds, strict=True)]
    parts = split(region.program, passes, region.hint)

    forward = _Forward(region, parts.forward)
    readable = [*live.values(), *parts.saved]
    run = Var("run_", "object", ())  # one more output: what the pieces need from the forward call
    attaching: defaultdict[Node, list[Node]] = defaultdict(list)
    for piece, seed, results in zip(region.pieces, seeds, parts.backwards, strict=True):
        read = set(ancestors(results))
        reads = [position for position, value in enumerate(readable) if value in read]
        flags = {flag: _sources_behind(region, piece, operand) for operand, flag in asked.items() if flag in read}
        program = Program([*flags, seed, *(readable[position] for position in reads)], results)
        kept = {region.exposed.get(region.aliases[x].storage) for step in piece.steps for x in region.kept[step]}
        watched = [position for position, var in enumerate(live) if var in kept]
        sizes = [*map(parts.forward.size_names.index, program.size_names)]
        inner = [var for var in piece.sources if var not in region.tensors]
        call = bind_program(program, len(flags))
        backward = _Backward(region, piece, inner, forward, call, sizes, [*flags.values()], reads, watched)
        attach = Node("attach", backward.attach, (run, piece.root, piece.sources, inner), result=piece.root)
        attaching[region.origins[piece.steps[0]]].append(attach)

    outputs, afterwards = [*region.outputs, run], _afterwards(region, attaching)
    return dataclasses.replace(region, program=parts.forward, outputs=outputs, afterwards=afterwards), forward


def _afterwards(region: TrainingRegion, attaching: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """In the graph's order, so that each happens in its own mode."""
    nodes = []
    for node in region.nodes:
        nodes += [node] if node.stateful or node in region.afterwards else []
        nodes += [*attaching.get(node, ()), *region.extras.get(node, ())]
    return without_idle_modes(nodes)


def _visible(region: TrainingRegion) -> dict[Var, Value]:
    values = (*region.program.params[len(region.numbers) :], *region.program.outputs)
    return dict(zip((*region.tensors, *region.outputs), values, strict=True))


def _sources_behind(region: TrainingRegion, piece: Piece, step: Step) -> list[Var]:
    behind = set(history([step]))
    return [var for var in piece.sources if region.steps[var] in behind]


def _backward_pass(
    region: TrainingRegion, piece: Piece, seed: Value, live: Mapping[Var, Value], asked: Mapping[Step, Value]
) -> list[Value]:
    def read(step: Step, x: Step) -> Value:
        return ops.where(asked[x] > 0, contents(step, x), 1) if region.forgotten.get(step) is x else contents(step, x)

    def contents(step: Step, x: Step) -> Value:
        alias = region.aliases[x] if x in region.kept[step] else None
        if alias is None or alias.storage not in region.exposed or alias.storage.maybe_copied:
            return x.value
        return _read(alias, ops.reshape(live[region.exposed[alias.storage]], alias.storage.contents.shape))

    sources = [region.steps[var] for var in piece.sources]
    found = backpropagate(piece.steps[0], seed, set(sources), read)
    return [found[step] for step in sources]


def _read(alias: Alias, contents: Value) -> Value:
    return alias.view.read(_read(alias.parent, contents)) if alias.parent and alias.view else contents


@dataclass(slots=True)
class _Run:
    inputs: Inputs
    readable: tuple[Tensor, ...]  # the inputs, the outputs and the saved tensors


class _Forward:
    def __init__(self, region: TrainingRegion, program: Program) -> None:
        self.is_retired = False
        self._program, self._outputs = program, len(region.outputs)
        self._call = bind_program(program, len(region.numbers), private=len(program.outputs) - self._outputs)
        self._first_tensor = len(program.size_names) + len(region.numbers)
        self._pack_hook = engine.pack_hook()

    def __call__(self, *args: Any) -> tuple[Any, ...] | None:
        # Hooks on saved tensors count and order them, so they must see the ones that eager saves.
        if self.is_retired or self._pack_hook:
            return None
        results = self._call(*args)
        if results is None and not self._program.updates:
            results = on_dense_copies(self._call, *args)
        if results is None:
            return None
        tensors = [*map(bridge.frozen, args[self._first_tensor :])]
        inputs = Inputs(self._program, args[: self._first_tensor], tensors, [*map(bridge.version_of, tensors)])
        return (*results[: self._outputs], _Run(inputs, (*tensors, *results)))


@dataclass(frozen=True)
class _Backward:
    region: TrainingRegion
    piece: Piece
    inner: Sequence[Var]  # the sources that are not inputs of the region
    forward: _Forward
    call: Bound
    sizes: Sequence[int]  # positions among the forward program's
    flags: Sequence[Sequence[Var]]  # each says whether the pass needs the gradient of any of these sources
    reads: Sequence[int]
    watched: Sequence[int]

    def attach(self, run: _Run, root: Tensor, sources: Sequence[Tensor], inner: Sequence[Tensor]) -> Tensor:
        pick: Callable[[int], Tensor] = run.readable.__getitem__
        backward = partial(self._run, run.inputs, [*map(pick, self.reads)], [*map(bridge.frozen, inner)])
        return bridge.attach(root, sources, [*map(pick, self.watched)], backward)

    def _run(
        self, inputs: Inputs, reads: Sequence[Tensor], inner: Sequence[Tensor], seed: Tensor, create_graph: bool
    ) -> Sequence[Tensor]:
        flags = [True] * len(self.flags)
        if flags and (is_needed := faults.running_grad()):
            flags = [is_needed(map(self._tensors(inputs, inner).get, sources)) for sources in self.flags]
        args = (*map(inputs.scalars.__getitem__, self.sizes), *flags, seed, *reads)
        gradients = self.call(*args) or on_dense_copies(self.call, *args)
        if gradients is None:
            raise RuntimeError("a gradient or a saved tensor no longer has its dtype, shape or device")
        if not create_graph:
            return gradients
        self.forward.is_retired = True  # from now on Paddle's own nodes do better
        tensors = self._tensors(inputs, inner)
        known = {self.region.steps[var]: tensors[var] for var in self.piece.sources}
        return with_history(inputs, self.piece.steps[0], known, seed, gradients)

    def _tensors(self, inputs: Inputs, inner: Sequence[Tensor]) -> dict[Var, Tensor]:
        return dict(zip((*self.region.tensors, *self.inner), (*inputs.tensors, *inner), strict=True))
