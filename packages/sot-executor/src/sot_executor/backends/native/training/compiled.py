"""Running the forward and backward programs of a region, under Paddle's engine."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sot_hook
from sot_executor.backends.native.binding import Bound, bind_program, on_dense_copies
from sot_executor.backends.native.regions import Region, without_idle_modes
from sot_executor.backends.native.training import faults
from sot_executor.backends.native.training.builder import Piece, TrainingRegion
from sot_executor.backends.native.training.higher import Inputs, with_history
from sot_executor.backends.native.training.passes import BackwardPass, Passes, compile_passes, visible_values
from sot_executor.graph import Node, Var
from sot_executor.paddle_abi import bridge, engine
from sot_executor.paddle_abi.bridge import Tensor

_CHANGED = (
    "a gradient or a saved tensor no longer has its dtype, shape or device, "
    "or has been overwritten with huge or non-finite values since the forward pass"
)


def compile_training(region: TrainingRegion) -> tuple[Region, Bound]:
    """A region that can be written out like any other, and its forward call."""
    if not region.pieces:
        call = bind_program(region.program, len(region.numbers))
        return dataclasses.replace(region, afterwards=_afterwards(region, {})), call
    forward = _Forward(region)
    run = Var("run_", "object", ())  # one more output: what the pieces need from the forward call
    attaching: defaultdict[Node, list[Node]] = defaultdict(list)
    for number, piece in enumerate(region.pieces):
        kept = {region.exposed.get(region.aliases[x].storage) for step in piece.steps for x in region.kept[step]}
        watched = [position for position, var in enumerate(visible_values(region)) if var in kept]
        inner = [var for var in piece.sources if var not in region.tensors]
        backward = _Backward(region, piece, number, inner, forward, watched)
        attach = Node("attach", backward.attach, (run, piece.root, piece.sources, inner), result=piece.root)
        attaching[region.origins[piece.steps[0]]].append(attach)

    outputs, afterwards = [*region.outputs, run], _afterwards(region, attaching)
    return dataclasses.replace(region, program=forward.passes.program, outputs=outputs, afterwards=afterwards), forward


def _afterwards(region: TrainingRegion, attaching: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """In the graph's order, so that each happens in its own mode."""
    nodes = []
    for node in region.nodes:
        nodes += [node] if node.stateful or node in region.afterwards else []
        nodes += [*attaching.get(node, ()), *region.extras.get(node, ())]
    return without_idle_modes(nodes)


@dataclass(slots=True)
class _Run:
    passes: Passes
    inputs: Inputs
    readable: tuple[Tensor, ...]  # the inputs, the outputs and the saved tensors


class _Forward:
    def __init__(self, region: TrainingRegion) -> None:
        self.is_retired = False
        self.passes = compile_passes(region, may_narrow=True)
        self._region, self._outputs = region, len(region.outputs)
        self._first_tensor = len(self.passes.program.size_names) + len(region.numbers)
        self._pack_hook = engine.pack_hook()

    def __call__(self, *args: Any) -> tuple[Any, ...] | None:
        # Hooks on saved tensors count and order them, so they must see the ones that eager saves.
        if self.is_retired or self._pack_hook:
            return None
        passes = self.passes
        results = passes.forward(*args)
        if results is None and not passes.program.updates:
            results = on_dense_copies(passes.forward, *args)
        if results is None and passes.is_narrowed:  # such data, like a mask of -inf, is likely to come again
            with sot_hook.intercept(None):
                self.passes = compile_passes(self._region, may_narrow=False)
            return self(*args)
        if results is None:
            return None
        tensors = [*map(bridge.frozen, args[self._first_tensor :])]
        inputs = Inputs(passes.program, args[: self._first_tensor], tensors, [*map(bridge.version_of, tensors)])
        return (*results[: self._outputs], _Run(passes, inputs, (*tensors, *results)))


@dataclass(frozen=True)
class _Backward:
    region: TrainingRegion
    piece: Piece
    number: int
    inner: Sequence[Var]  # the sources that are not inputs of the region
    forward: _Forward
    watched: Sequence[int]

    def attach(self, run: _Run, root: Tensor, sources: Sequence[Tensor], inner: Sequence[Tensor]) -> Tensor:
        pick: Callable[[int], Tensor] = run.readable.__getitem__
        compiled = run.passes.backwards[self.number]
        reads, inner = [*map(pick, compiled.reads)], [*map(bridge.frozen, inner)]
        backward = partial(self._run, compiled, run.inputs, reads, inner)
        return bridge.attach(root, sources, [*map(pick, self.watched)], backward)

    def _run(
        self,
        compiled: BackwardPass,
        inputs: Inputs,
        reads: Sequence[Tensor],
        inner: Sequence[Tensor],
        seed: Tensor,
        create_graph: bool,
    ) -> Sequence[Tensor]:
        flags = [True] * len(compiled.flags)
        if flags and (is_needed := faults.running_grad()):
            flags = [is_needed(map(self._tensors(inputs, inner).get, sources)) for sources in compiled.flags]
        args = (*map(inputs.scalars.__getitem__, compiled.sizes), *flags, seed, *reads)
        gradients = compiled.call(*args) or on_dense_copies(compiled.call, *args)
        if gradients is None:
            raise RuntimeError(_CHANGED)
        if not create_graph:
            return gradients
        self.forward.is_retired = True  # from now on Paddle's own nodes do better
        tensors = self._tensors(inputs, inner)
        known = {self.region.steps[var]: tensors[var] for var in self.piece.sources}
        return with_history(inputs, self.piece.steps[0], known, seed, gradients)

    def _tensors(self, inputs: Inputs, inner: Sequence[Tensor]) -> dict[Var, Tensor]:
        return dict(zip((*self.region.tensors, *self.inner), (*inputs.tensors, *inner), strict=True))
