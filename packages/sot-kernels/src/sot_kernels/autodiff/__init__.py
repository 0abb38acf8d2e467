"""Reverse-mode derivatives of programs, to any order."""

from sot_kernels.autodiff.reverse import ancestors, gradients, replace_equal, substitute
from sot_kernels.autodiff.saving import Split, split
from sot_kernels.autodiff.sparsity import narrow_passes
from sot_kernels.autodiff.sums import sum_to
from sot_kernels.autodiff.tape import Step, backpropagate, differentiate, history, record, snapshot

__all__ = [
    "Split",
    "Step",
    "ancestors",
    "backpropagate",
    "differentiate",
    "gradients",
    "history",
    "narrow_passes",
    "record",
    "replace_equal",
    "snapshot",
    "split",
    "substitute",
    "sum_to",
]
