"""Where `DROPOUT_BY_MASK` was defined."""

from sot_executor.backends.native.rules.random import DROPOUT_BY_MASK

__all__ = ["DROPOUT_BY_MASK"]
