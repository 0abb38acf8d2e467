"""`FunctionGraph`, with its printer, its verifier and its reference evaluator."""

from sot_executor.graph.ir import FunctionGraph, Input, Location, Node, Opaque, Var
from sot_executor.graph.sizes import Poly, Size, Symbol
from sot_executor.graph.verifier import verify

__all__ = ["FunctionGraph", "Input", "Location", "Node", "Opaque", "Poly", "Size", "Symbol", "Var", "verify"]
