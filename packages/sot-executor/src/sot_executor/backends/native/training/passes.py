"""The forward program of a region, and the backward program of each of its pieces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sot_executor.backends.native.aliases import Alias
from sot_executor.backends.native.binding import Bound, bind_program
from sot_executor.backends.native.training.builder import Piece, TrainingRegion
from sot_executor.graph import Var
from sot_kernels import Program, Value, ops, param
from sot_kernels.autodiff import Step, ancestors, backpropagate, history, narrow_passes, split


@dataclass(frozen=True)
class BackwardPass:
    call: Bound
    sizes: Sequence[int]  # positions among the forward program's
    flags: Sequence[Sequence[Var]]  # each says whether the pass needs the gradient of any of these sources
    reads: Sequence[int]  # positions among the inputs, the outputs and the saved tensors


@dataclass(frozen=True)
class Passes:
    program: Program
    forward: Bound
    backwards: Sequence[BackwardPass]
    is_narrowed: bool  # then `forward` also refuses data that might not be finite in the rows that it leaves out


def compile_passes(region: TrainingRegion, may_narrow: bool) -> Passes:
    # Tensors that other code can write are read when the backward pass runs, exactly where Paddle would read them.
    visible = visible_values(region)
    live = {var: param(*value.type) for var, value in visible.items()}
    seeds = [param(*piece.steps[0].value.type) for piece in region.pieces]
    asked = {operand: param("float64", ()) for operand in region.forgotten.values()}  # each is 1 or 0
    gradients = [_gradients(region, *pair, live, asked) for pair in zip(region.pieces, seeds, strict=True)]
    stand_ins = {live[var]: value for var, value in visible.items()}
    narrowed = narrow_passes(region.program, gradients, seeds, stand_ins, region.hint) if may_narrow else None
    forward, gradients, conditions = narrowed or (region.program, gradients, {})
    parts = split(forward, gradients, region.hint)

    readable, backwards = [*live.values(), *parts.saved], []
    for piece, seed, results in zip(region.pieces, seeds, parts.backwards, strict=True):
        read = set(ancestors(results))
        reads = [position for position, value in enumerate(readable) if value in read]
        flags = {flag: _sources_behind(region, piece, operand) for operand, flag in asked.items() if flag in read}
        checks = [condition for value, condition in conditions.items() if value in read]
        program = Program([*flags, seed, *(readable[position] for position in reads)], results, checks=checks)
        sizes = [*map(parts.forward.size_names.index, program.size_names)]
        backwards.append(BackwardPass(bind_program(program, len(flags)), sizes, [*flags.values()], reads))
    call = bind_program(parts.forward, len(region.numbers), private=len(parts.saved))
    return Passes(parts.forward, call, backwards, narrowed is not None)


def visible_values(region: TrainingRegion) -> dict[Var, Value]:
    values = (*region.program.params[len(region.numbers) :], *region.program.outputs)
    return dict(zip((*region.tensors, *region.outputs), values, strict=True))


def _sources_behind(region: TrainingRegion, piece: Piece, step: Step) -> list[Var]:
    behind = set(history([step]))
    return [var for var in piece.sources if region.steps[var] in behind]


def _gradients(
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
