"""The interpreter: one loop, one handler for each micro-op, and calls."""
