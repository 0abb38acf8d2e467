"""Guards as data, evaluated in C, and a cache of code that is valid under them."""

from sot_guards._native import DECLINED, MISSING, Dispatcher, TailCall, TensorProbe
from sot_guards.cache import OpcodeExecutorCache
from sot_guards.guards import Distinct, Equals, Guard, Is, IsNot, KeysAre, LengthIs, Same, TensorIs, TypeIs
from sot_guards.reference import CrossCheckError, Failure, first_failure
from sot_guards.request import Request
from sot_guards.sources import (
    Argument,
    Attr,
    Call,
    Callee,
    CellContents,
    ClassAttr,
    Constant,
    Dimension,
    InstanceDict,
    Item,
    Length,
    Lookup,
    Source,
    TypeOf,
    Weak,
)
from sot_guards.table import Table
from sot_guards.translation import CachePolicy, CustomCode, Translation

__all__ = [
    "DECLINED",
    "MISSING",
    "Argument",
    "Attr",
    "CachePolicy",
    "Call",
    "Callee",
    "CellContents",
    "ClassAttr",
    "Constant",
    "CrossCheckError",
    "CustomCode",
    "Dimension",
    "Dispatcher",
    "Distinct",
    "Equals",
    "Failure",
    "Guard",
    "InstanceDict",
    "Is",
    "IsNot",
    "Item",
    "KeysAre",
    "Length",
    "LengthIs",
    "Lookup",
    "OpcodeExecutorCache",
    "Request",
    "Same",
    "Source",
    "Table",
    "TailCall",
    "TensorIs",
    "TensorProbe",
    "Translation",
    "TypeIs",
    "TypeOf",
    "Weak",
    "first_failure",
]
