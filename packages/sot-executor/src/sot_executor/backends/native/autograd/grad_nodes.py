"""Cutting a tape into the autograd nodes that stand for it in Paddle's graph.

One node for a whole region would be observable: `paddle.grad(loss, logits)` would find no path. So a node is the part
of the history that only one tensor's gradient passes through. Cutting at every tensor that leaves the region, and
wherever two of those share a past, gives each node the very edges that eager's nodes have together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from sot_executor.graph import Var
from sot_kernels.autodiff import Step, history


@dataclass(frozen=True)
class GradNode:
    root: Var  # the tensor whose gradient it takes
    sources: dict[Var, Step]  # and those that it gives gradients to
    steps: list[Step]  # the root's first

    @cached_property
    def behind(self) -> dict[Step, set[Step]]:
        """The sources that the gradient of each step reaches."""
        found = {source: {source} for source in self.sources.values()}
        for step in reversed(self.steps):
            found[step] = {source for operand, _ in step.edges for source in found[operand]}
        return found


def cut(steps: Mapping[Var, Step], outputs: Iterable[Var], views: Iterable[Var]) -> list[GradNode]:
    """The nodes behind `outputs`, oldest first. Paddle makes `views`, and gives them nodes of its own."""
    roots = {steps[var] for var in outputs if var in steps and steps[var].edges}
    ends = {steps[var] for var in views if var in steps}
    readers: defaultdict[Step, dict[Step, None]] = defaultdict(dict)  # the nodes that pass a step a gradient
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
    # The graph has no name for a gradient that is on its way through `paddle.grad`.
    names = {root: Var(f"gradient{root.serial}_", root.value.dtype, (), stop_gradient=False) for root in members}
    names |= {step: var for var, step in steps.items()}
    return [GradNode(names[root], {names[x]: x for x in sources[root]}, members[root]) for root in reversed(members)]
