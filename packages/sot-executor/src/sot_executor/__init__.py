"""The opcode executor, its graphs and its backends. Most users import `sot` instead."""

from sot_executor import psdb
from sot_executor.api import reset, stats, symbolic_translate
from sot_executor.automatic import enabled
from sot_executor.errors import GraphBreakError, InternalError, SotExtraInfo, TranslationWarning
from sot_executor.graph import FunctionGraph

__all__ = [
    "FunctionGraph",
    "GraphBreakError",
    "InternalError",
    "SotExtraInfo",
    "TranslationWarning",
    "enabled",
    "psdb",
    "reset",
    "stats",
    "symbolic_translate",
]
