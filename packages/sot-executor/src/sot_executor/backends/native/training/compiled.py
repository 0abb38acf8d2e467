"""Running the forward and backward programs of a region, under Paddle's engine."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sot_executor.backends import recomputation
from sot_executor.backends.native.autograd.grad_nodes import GradNode
from sot_executor.backends.native.regions import Region
from sot_executor.backends.native.training.higher import Inputs, with_history
from sot_executor.backends.native.training.passes import BackwardPass, compile_passes
from sot_executor.backends.native.training.pruning import running_grad
from sot_executor.graph import Node, Var
from sot_executor.paddle_abi import bridge, flags
from sot_executor.paddle_abi.bridge import Tensor
from sot_kernels.autodiff import Step


def compile_training(region: Region, is_recomputed: bool) -> tuple[Region, Forward]:
    """A region whose epilogue attaches its autograd nodes, and its forward call."""
    forward, epilogue = Forward(region, is_recomputed), dict(region.epilogue)
    run = Var("run_", "object", ())  # one more output: what the backward passes need from the forward call
    for grad_node, compiled in zip(region.grad_nodes, forward.passes.backwards, strict=True):
        backward, origin = _Backward(region, grad_node, compiled, forward), region.tape.origins[grad_node.steps[0]]
        args = (run, grad_node.root, list(grad_node.sources), backward.inner)
        epilogue[origin] = [*epilogue.get(origin, ()), Node("attach", backward.attach, args, result=grad_node.root)]
    outputs = [*region.outputs, run]
    return dataclasses.replace(region, program=forward.passes.program, outputs=outputs, epilogue=epilogue), forward


@dataclass(slots=True)
class _Run:
    inputs: Inputs
    readable: tuple[Tensor, ...]  # the inputs, the outputs and the saved tensors


class Forward:
    """A region's forward call. It gives None, so that the region is replayed, once it has retired."""

    def __init__(self, region: Region, is_recomputed: bool) -> None:
        self.is_retired, self.is_recomputed = False, is_recomputed
        self.passes = compile_passes(region)
        self._outputs = len(region.outputs)
        self._first_tensor = len(self.passes.program.size_names) + len(region.numbers)

    def __call__(self, *args: Any) -> tuple[Any, ...] | None:
        passes = self.passes
        if self.is_retired:
            return None
        results = passes.forward(*args)
        if results is None:
            return None
        tensors = [*map(bridge.with_current_history, args[self._first_tensor :])]
        inputs = Inputs(passes.program, args[: self._first_tensor], tensors, bridge.versions_of(tensors))
        return (*results[: self._outputs], _Run(inputs, (*tensors, *results)))


@dataclass(slots=True)
class _Saved:
    """What one autograd node holds until its backward pass."""

    inputs: Inputs
    inner: Sequence[Tensor]
    reads: Sequence[Tensor]
    watched: Sequence[Tensor]
    versions: tuple[int, ...]
    fetch: recomputation.Fetch | None = None  # in place of the last three


class _Backward:
    def __init__(self, region: Region, grad_node: GradNode, compiled: BackwardPass, forward: Forward) -> None:
        self._region, self._grad_node, self._compiled, self._forward = region, grad_node, compiled, forward
        self.inner = [var for var in grad_node.sources if var not in region.tensors]  # the sources that are no inputs
        # The positions of the tensors that Paddle's nodes would keep, each with the steps that fail if it is written.
        self._keepers: defaultdict[int, list[Step]] = defaultdict(list)
        for step in grad_node.steps:
            for storage in region.exposed.keys() & {region.tape.aliases[x].storage for x in region.tape.kept[step]}:
                self._keepers[region.exposed[storage]].append(step)

    def attach(self, run: _Run, root: Tensor, sources: Sequence[Tensor], inner: Sequence[Tensor]) -> Tensor:
        pick: Callable[[int], Tensor] = run.readable.__getitem__
        watched, reads = [*map(pick, self._keepers)], [*map(pick, self._compiled.reads)]
        inner = [*map(bridge.with_current_history, inner)]
        if self._forward.is_recomputed and (fetch := recomputation.defer((self, *run.inputs.sizes().values()), reads)):
            saved = _Saved(run.inputs, inner, (), (), (), fetch)
        else:
            saved = _Saved(run.inputs, inner, reads, watched, bridge.versions_of(watched))
        return bridge.attach(root, sources, partial(self._run, saved))

    def _run(self, saved: _Saved, seed: Tensor, create_graph: bool) -> Sequence[Tensor] | None:
        if (versions := bridge.versions_of(saved.watched)) != saved.versions:
            changed = zip(self._keepers.values(), versions, saved.versions, strict=True)
            if any(self._are_wanted(saved, [step for steps, new, old in changed if new != old for step in steps])):
                return None
        reads = saved.fetch() if saved.fetch and self._compiled.reads else saved.reads
        if reads is None and (reads := self._computed_again(saved.inputs)) is None:
            return None
        args = (*self._are_wanted(saved, self._compiled.flags), seed, *reads)
        gradients = self._compute(saved.inputs, args)
        if flags.inspects_ops():  # it was set after the forward pass, and only Paddle's ops obey it
            gradients = [gradient.scale() for gradient in gradients]
        if not create_graph:
            return gradients
        self._forward.is_retired = True  # from now on Paddle's own nodes do better
        program = self._forward.passes.program
        values = [*program.params[len(self._region.numbers) :], *program.outputs]
        at_hand = dict(zip(map(values.__getitem__, self._compiled.reads), reads, strict=True))
        tape, sources = self._region.tape, self._sources(saved)
        return with_history(saved.inputs, at_hand, tape, self._grad_node, sources, seed, gradients)

    def _computed_again(self, inputs: Inputs) -> Sequence[Tensor] | None:
        """What the pass reads, if the second call of a recomputed function has run other code than the first."""
        is_intact = bridge.versions_of(inputs.tensors) == inputs.versions
        results = self._forward.passes.forward(*inputs.scalars, *inputs.tensors) if is_intact else None
        return None if results is None else [*map((*inputs.tensors, *results).__getitem__, self._compiled.reads)]

    def _compute(self, inputs: Inputs, args: Sequence[Any]) -> Sequence[Tensor]:
        for variant in self._compiled.variants:
            call, given = variant.call, (*map(inputs.scalars.__getitem__, variant.sizes), *args)
            if gradients := call(*given):
                return gradients
        raise RuntimeError("a gradient or a saved tensor no longer has its dtype, shape or device")

    def _are_wanted(self, saved: _Saved, steps: Sequence[Step]) -> Iterable[bool]:
        """Whether the running pass needs the gradient of each step. `paddle.grad` leaves out what it does not."""
        if not steps or (is_needed := running_grad()) is None:
            return [True] * len(steps)
        tensors = self._sources(saved)
        return [is_needed(map(tensors.get, self._grad_node.behind.get(step, ()))) for step in steps]

    def _sources(self, saved: _Saved) -> dict[Step, Tensor]:
        names, tensors = (*self._region.tensors, *self.inner), (*saved.inputs.tensors, *saved.inner)
        known = dict(zip(names, tensors, strict=True))
        return {step: known[var] for var, step in self._grad_node.sources.items()}
