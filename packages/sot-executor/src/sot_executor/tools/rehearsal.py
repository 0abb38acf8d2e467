"""Running a graph once more, in a way that the program cannot notice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from sot_executor.graph import FunctionGraph, Input, Var
from sot_executor.ops import traits_of
from sot_executor.ops.autograd import given_gradients
from sot_executor.ops.modes import MODES
from sot_executor.paddle_abi import engine


def is_unseen(graph: FunctionGraph) -> bool:
    """The program's own code would run in hooks on saved tensors or on a backward pass, and in a `PyLayer`'s pass."""
    traits = [*map(traits_of, graph.nodes)]
    calls_back = any(x.custom_gradient for x in traits) and any(x.changes_gradients for x in traits)
    return not calls_back and not (engine.is_readable() and engine.has_global_hooks())


@contextlib.contextmanager
def of(
    graph: FunctionGraph, inputs: Sequence[Any], contents: Mapping[Var, paddle.Tensor] | None = None
) -> Iterator[tuple[dict[Input, Any], dict[Var, paddle.Tensor]]]:
    """Stand-ins for the inputs, perhaps with other `contents`, and the leaves that their gradients go to.

    Afterwards the modes and the random generator are put back.
    """
    given = dict(zip(graph.inputs, inputs, strict=True))
    writes = any(node.writes or node.renames for node in graph.nodes)
    contents = contents or {var: x for var, x in given.items() if isinstance(var, Var)}
    leaves = {var: x.detach().clone() if writes else x.detach() for var, x in contents.items()}
    for var, leaf in leaves.items():
        leaf.stop_gradient = var.stop_gradient
    for var, gradient in (pair for node in graph.nodes for pair in given_gradients(node)):
        if var in leaves and gradient in leaves:
            leaves[var].grad_ = leaves[gradient]
    with contextlib.ExitStack() as stack:
        if any(node.random for node in graph.nodes):
            stack.callback(paddle.set_rng_state, paddle.get_rng_state())
        for mode in MODES.values():
            stack.callback(mode.set, mode.get())
        with paddle.enable_grad():  # Paddle refuses to write to a leaf with a gradient
            copies = {var: x.clone() if writes and not given[var].is_leaf else x for var, x in leaves.items()}
        yield {name: copies.get(name, x) if isinstance(name, Var) else x for name, x in given.items()}, leaves


def backward_pass(graph: FunctionGraph, results: Iterable[paddle.Tensor]) -> Callable[[], None]:
    """It starts from uneven seeds, which are not from the user's random stream."""
    # A graph's own backward pass has used up its history, and a `PyLayer` would run the user's code again.
    is_barred = any(traits.changes_gradients or traits.custom_gradient for traits in map(traits_of, graph.nodes))
    roots = [] if is_barred else [x for x in results if not x.stop_gradient and x.is_floating_point()]
    seeds = [paddle.to_tensor(np.cos(np.arange(x.size)).reshape(x.shape), place=x.place).astype(x.dtype) for x in roots]

    def run() -> None:
        if roots:
            with contextlib.suppress(RuntimeError, ValueError, OSError):  # Paddle lacks the derivatives of some ops
                paddle.autograd.backward(roots, seeds)

    return run
