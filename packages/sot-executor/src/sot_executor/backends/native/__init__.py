"""The `native` backend: regions of a graph as machine code, and the rest through replay."""

from sot_executor.backends.native.assembly import compile_native
from sot_executor.backends.native.planning import replayed_nodes

__all__ = ["compile_native", "replayed_nodes"]
