"""The forward program of a region, and the backward program of each of its autograd nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import sot_hook
from sot_executor.backends.native import background
from sot_executor.backends.native.aliases import Storage
from sot_executor.backends.native.autograd.grad_nodes import GradNode
from sot_executor.backends.native.binding import Bound, building, start_binding
from sot_executor.backends.native.regions import Region
from sot_kernels import Program, Target, Value, ops, param, verify
from sot_kernels.autodiff import Step, ancestors, backpropagate, narrow_passes, split
from sot_kernels.host import Batch
from sot_kernels.schedule.conv_methods import choose_layouts, choose_saved_layouts


@dataclass(eq=False)
class Variant:
    program: Program
    numbers: int
    sizes: Sequence[int]  # positions among the forward program's

    @functools.cached_property
    def call(self) -> Bound:
        with sot_hook.intercept(None), building() as batch:
            return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Bound]:
        return start_binding(batch, self.program, self.numbers, must_run=True)


@dataclass(frozen=True)
class BackwardPass:
    variants: Sequence[Variant]  # one that leaves rows out declines if those may not be finite; the last has them all
    flags: Sequence[Step]  # each says whether the pass needs the gradient of this step
    reads: Sequence[int]  # positions among the inputs, the outputs and the saved tensors


@dataclass(frozen=True)
class Passes:
    program: Program
    forward: Bound
    backwards: Sequence[BackwardPass]


def compile_passes(region: Region) -> Passes:
    tape, hint = region.tape, region.tape.lowering.hint
    # Tensors that other code can write are read when the backward pass runs, exactly where Paddle would read them.
    values = [*region.program.params[len(region.numbers) :], *region.program.outputs]
    live = [param(*value.type) for value in values]
    seeds = [param(*grad_node.steps[0].value.type) for grad_node in region.grad_nodes]
    asked = {operand: param("float64", ()) for operand in tape.forgotten.values()}  # each is 1 or 0
    exposed = {storage: live[position] for storage, position in region.exposed.items()}
    whole = [_gradients(region, *pair, exposed, asked) for pair in zip(region.grad_nodes, seeds, strict=True)]
    narrowed = narrow_passes(region.program, whole, seeds, dict(zip(live, values, strict=True)), hint)
    forward, quick = narrowed or (region.program, [[] for _ in whole])
    parts, is_laid = choose_saved_layouts(split(forward, [*whole, *quick], hint), Target.host())

    readable, programs = [*live, *parts.saved], []
    for seed, gradients, narrow in zip(seeds, parts.backwards, parts.backwards[len(whole) :], strict=False):
        read = set(ancestors([*gradients, *narrow]))
        params = [*(flag for flag in asked.values() if flag in read), seed, *(x for x in readable if x in read)]
        programs.append([Program(params, narrow[:-1], checks=narrow[-1:])] if narrow else [])
        programs[-1].append(Program(params, gradients))
        programs[-1] = [choose_layouts(program, Target.host(), is_laid) for program in programs[-1]]
    # A call whose sizes the backward pass would decline is replayed.
    conditions = [size for variants in programs for program in variants for size in verify(program)]
    outputs = [*parts.forward.outputs[: len(region.outputs)], *parts.forward.outputs[len(forward.outputs) :]]
    forward = replace(parts.forward, outputs=outputs, nonnegative=[*forward.nonnegative, *conditions])

    backwards = []
    for variants in programs:
        read = set(variants[0].params)
        flags = [step for step, flag in asked.items() if flag in read]
        lazy = [Variant(x, len(flags), [*map(forward.size_names.index, x.size_names)]) for x in variants]
        backwards.append(BackwardPass(lazy, flags, [at for at, value in enumerate(readable) if value in read]))
    return Passes(forward, _bind_together(region, forward, backwards), backwards)


def _bind_together(region: Region, forward: Program, backwards: Sequence[BackwardPass]) -> Bound:
    """Each first variant now, while a failure can still be answered by replay; all, if no later call may wait."""
    count = 1 if background.collecting.get() is None else None
    with building() as batch:
        started = {variant: variant.start(batch) for backward in backwards for variant in backward.variants[:count]}
        finish_forward = start_binding(batch, forward, len(region.numbers), region.layouts)
        for variant, finish in started.items():
            variant.call = finish()
        return finish_forward()


def _gradients(
    region: Region, grad_node: GradNode, seed: Value, exposed: Mapping[Storage, Value], asked: Mapping[Step, Value]
) -> list[Value]:
    tape = region.tape

    def read(step: Step, x: Step) -> Value:
        return ops.where(asked[x] > 0, contents(step, x), 1) if tape.forgotten.get(step) is x else contents(step, x)

    def contents(step: Step, x: Step) -> Value:
        alias = tape.aliases[x] if x in tape.kept[step] else None
        if alias is None or alias.storage not in exposed or alias.storage.maybe_copied:
            return x.value
        return alias.read(ops.reshape(exposed[alias.storage], alias.storage.contents.shape))

    found = backpropagate(grad_node.steps[0], seed, set(grad_node.sources.values()), read)
    return [found[step] for step in grad_node.sources.values()]
