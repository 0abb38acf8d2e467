"""Regions that need gradients: compiled backward passes, hung on Paddle's own autograd engine."""

from sot_executor.backends.native.rules.registry import DERIVATIVES, OWN_RULES

__all__ = ["DERIVATIVES", "OWN_RULES"]
