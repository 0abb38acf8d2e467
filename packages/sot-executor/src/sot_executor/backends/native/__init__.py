"""The `native` backend: regions of a graph as machine code, and the rest through replay."""

from sot_executor.backends.native.assembly import compile_native
from sot_executor.backends.native.counter import native_runs, reset_native_runs
from sot_executor.backends.native.coverage import replayed_nodes

__all__ = ["compile_native", "native_runs", "replayed_nodes", "reset_native_runs"]
