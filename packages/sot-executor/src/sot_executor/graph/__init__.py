"""`FunctionGraph`, with its printer, its verifier and its reference evaluator."""

from sot_executor.graph.function import FunctionGraph
from sot_executor.graph.ir import Input, Node, Opaque, Var
from sot_executor.graph.sizes import Poly, Size, Sizes, Symbol
from sot_executor.graph.verifier import verify

__all__ = ["FunctionGraph", "Input", "Node", "Opaque", "Poly", "Size", "Sizes", "Symbol", "Var", "verify"]
