"""A PEP 523 frame hook: watch or replace the Python calls that one thread makes."""

from sot_hook._hook import current, intercept, skip, suspended

__all__ = ["current", "intercept", "skip", "suspended"]
