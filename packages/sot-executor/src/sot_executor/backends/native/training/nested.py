"""When `paddle.grad` inside a region may be compiled: only where Paddle's higher derivatives are ours."""

from __future__ import annotations

import paddle
from paddle.base import core

from sot_executor.backends.native.autograd.tape import OUTSIDE
from sot_executor.backends.native.regions import Region
from sot_executor.backends.native.rules.registry import DERIVATIVES
from sot_executor.graph import FunctionGraph, Input, Symbol, Var
from sot_executor.graph.ir import leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops import traits_of
from sot_executor.ops.autograd import GRAD
from sot_executor.paddle_abi import engine
from sot_kernels.autodiff import history


def difference_from_paddle(graph: FunctionGraph, region: Region) -> str:
    """Why compiling the region's `paddle.grad` might not give what Paddle gives. Empty if it would."""
    steps = region.tape.freed | region.tape.steps
    passed = set(history(steps[var] for node in region.nodes if node.op == GRAD for var in node.arguments["outputs"]))
    names = {region.tape.origins[step].op for step in passed if step.edges} - {GRAD}
    if others := [name for name in names if not DERIVATIVES[name].any_order]:
        return f"Paddle's higher derivatives of {min(others)} may differ from the compiler's"
    if any(steps.get(var) in passed for var in _with_history(graph).intersection(region.tensors)):
        return OUTSIDE
    return "" if _has_paddles_edges(graph, region) else "Paddle's nodes fail, or reach other tensors than ours"


def _with_history(graph: FunctionGraph) -> set[Var]:
    """Tensors whose history may go on outside a region. The graph's inputs are leaves, if gradients reach them."""
    found: set[Var] = set()
    for node in graph.nodes:
        kept = node.writes if traits_of(node).unversioned else ()  # as an optimizer's weights
        found.update(x for x in leaves(node.result) if isinstance(x, Var) and not x.stop_gradient and x not in kept)
        found.update(new for old, new in node.renames.items() if old in found)
    return found


def _has_paddles_edges(graph: FunctionGraph, region: Region) -> bool:
    """Paddle's nodes for gradients give zeros where we might give None, and some have no derivative. So ask them."""
    results = [var for var in region.escaping if not var.stop_gradient]
    if not region.grad_nodes:
        return True
    if core.eager._is_run_in_backward() or engine.pack_hook():  # the engine is busy, or the trial would be seen
        return False
    steps = region.tape.freed | region.tape.steps
    symbols = [name for name in graph.inputs if isinstance(name, Symbol)]
    symbols += dict.fromkeys(symbol for node in region.nodes for symbol in node.sizes_from_data())
    names: list[Input] = [*symbols, *region.tensors]
    tensors = {var: _ones(var) for var in region.tensors}
    trial = FunctionGraph(names, region.nodes, results)
    try:
        with paddle.set_grad_enabled(region.grad_enabled):
            tensors |= zip(results, trial(*(symbol.hint for symbol in symbols), *tensors.values()), strict=True)
        for result in results:
            varying = [var for var in tensors if not var.stop_gradient and var is not result]
            found = paddle.grad(tensors[result], [tensors[var] for var in varying], allow_unused=True)
            reached = history([steps[result]])
            if [gradient is not None for gradient in found] != [steps.get(var) in reached for var in varying]:
                return False
    except (RuntimeError, ValueError, IndexError, SystemError):
        return False
    return True


def _ones(var: Var) -> paddle.Tensor:
    tensor = paddle._C_ops.full([*map(hint, var.shape)], 1, getattr(paddle, var.dtype), paddle.CPUPlace())
    tensor.stop_gradient = var.stop_gradient
    return tensor
