"""What is true of each Paddle op: its signature, traits and shape rule. Importing a family defines its ops."""

from sot_executor.ops import (  # noqa: F401
    activations,
    arithmetic,
    autograd,
    convolution,
    creation,
    detection,
    indexing,
    layout,
    linalg,
    losses,
    normalization,
    optimizers,
    pooling,
    quantisation,
    random,
    recurrent,
    reductions,
    resampling,
    sorting,
    unary,
)
from sot_executor.ops.registry import OPS, Op, traits_of

__all__ = ["OPS", "Op", "traits_of"]
