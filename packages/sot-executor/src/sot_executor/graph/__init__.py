"""`FunctionGraph`, with its printer, its verifier and its reference evaluator."""

from sot_executor.graph.ir import FunctionGraph, Input, Node, Opaque, Var
from sot_executor.graph.sizes import Poly, Size, Symbol
from sot_executor.graph.verifier import verify

__all__ = ["FunctionGraph", "Input", "Node", "Opaque", "Poly", "Size", "Symbol", "Var", "verify"]
