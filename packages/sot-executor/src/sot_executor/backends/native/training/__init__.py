"""Regions that need gradients: compiled backward passes, hung on Paddle's own autograd engine.

Importing a module of derivatives registers them.
"""

from sot_executor.backends.native.rules.registry import DERIVATIVES, OWN_RULES
from sot_executor.backends.native.training import elementwise, layers, losses

__all__ = ["DERIVATIVES", "OWN_RULES", "elementwise", "layers", "losses"]
