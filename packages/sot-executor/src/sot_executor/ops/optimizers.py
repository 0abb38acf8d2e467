"""The updates of optimizers, and gradient clipping."""

from __future__ import annotations

from typing import Any

from sot_executor.graph import Sizes
from sot_executor.graph.ir import leaves
from sot_executor.ops.registry import define
from sot_executor.ops.shape_rules import Shape, like_x, pattern, shapes_in

_LEAST_LIMIT = 1e-37  # a smaller one may be 0 as a `float32`
_MOMENTUM = "weight gradient velocity rate master inertia is_nesterov regularizer decay mixed rescale"
_ADAM_STATE = "mean square peak first_power second_power master"
_ADAM = (
    f"weight gradient rate {_ADAM_STATE} skip first_beta second_beta epsilon {{}} "
    "is_lazy rows_for_threads mixed shares_powers uses_peak"
)


def _fixed_sizes(s: Sizes, /, **arguments: Any) -> list[Shape]:
    """The results are the tensors that were written. Only the numbers, which may follow a schedule, stay symbolic."""
    for size in leaves(shapes_in(*arguments.values())):
        s.static(size)
    return []


def _update(names: str, signature: str, state: str) -> None:
    define(names, signature, _fixed_sizes, symbolic=True, writes=f"weight {state}", unversioned=True)


_update("sgd_", "weight rate gradient master mixed", "master")
_update("momentum_ merged_momentum_", _MOMENTUM, "velocity master")
_update("adam_", _ADAM.format(""), _ADAM_STATE)
_update("adamw_", _ADAM.format("ratio decay decays"), _ADAM_STATE)
_update("merged_adam_", f"weight gradient rate {_ADAM_STATE}", _ADAM_STATE)
_update("adadelta_ adagrad_ adamax_ asgd_ lamb_ nadam_ radam_ rmsprop_ rprop_", "weight", "rest")  # or fewer

define("squared_l2_norm", "x", pattern("*->1"))
define("clip_by_norm", "x limit", like_x, symbolic=True, checks="limit", accepts=lambda limit: limit > _LEAST_LIMIT)
