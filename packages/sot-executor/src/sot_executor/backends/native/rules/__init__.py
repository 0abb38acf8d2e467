"""Each Paddle op's lowering to the primitives of `sot_kernels`, and its derivative, in one module for each family."""

import importlib
import pkgutil

from sot_executor.backends.native.rules.registry import RULES

__all__ = ["RULES"]

for _module in pkgutil.iter_modules(__path__):  # importing a module registers its rules
    importlib.import_module(f"{__name__}.{_module.name}")
