"""How each Paddle op is spelt in the primitives of `sot_kernels`. Importing a module registers its rules."""

from sot_executor.backends.native.rules import (  # noqa: F401
    arithmetic,
    functions,
    indexing,
    layers,
    losses,
    optimizers,
    reductions,
    resampling,
    shapes,
    windows,
)
from sot_executor.backends.native.rules.registry import RULES

__all__ = ["RULES"]
