"""A fast path for the commonest graph break: a branch on a boolean tensor."""

from __future__ import annotations

import paddle

from sot_executor.base import reasons
from sot_executor.capture.trace import classes
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef
from sot_executor.capture.vm.handlers import Invoke

_MEMBERS = vars(paddle.Tensor)
_STOCK_TRUTH = _MEMBERS["__nonzero__"]
_element = _MEMBERS["_getitem_from_offset"]


def with_fast_path(t: Trace, reason: reasons.Reason, step: Invoke) -> Invoke:
    """Paddle takes as long over `bool(tensor)` as a small graph takes to run."""
    ref = step.args[0].parts if reason is reasons.TENSOR_BRANCH and len(step.args) == 1 else None
    if not isinstance(ref, TensorRef) or ref.var.dtype != "bool" or any(size != 1 for size in ref.var.shape):
        return step
    truth = classes.lookup(t, type(step.args[0].obj), "__nonzero__")
    return Invoke(t.fixed(_read_flag), step.args) if truth and t.is_(truth, _STOCK_TRUTH) else step


def _read_flag(flag: paddle.Tensor) -> bool:
    return bool(_element(flag))
