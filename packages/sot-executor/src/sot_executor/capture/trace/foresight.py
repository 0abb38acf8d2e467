"""Now `propagation`."""

from sot_executor.capture.trace.propagation import after_step

__all__ = ["after_step"]
