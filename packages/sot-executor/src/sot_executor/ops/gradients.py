"""To be deleted: import from `ops.autograd`."""

from sot_executor.ops.autograd import BACKWARD, CLEAR, GRAD, given_gradients

__all__ = ["BACKWARD", "CLEAR", "GRAD", "given_gradients"]
