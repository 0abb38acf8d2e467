"""The opcode executor, its graphs and its backends. Most users import `sot` instead."""

from sot_executor import builtin_names, psdb
from sot_executor.api import reset, stats, symbolic_translate
from sot_executor.automatic import enabled
from sot_executor.drop_in import to_static
from sot_executor.errors import ExportError, GraphBreakError, InternalError, SotExtraInfo, TranslationWarning
from sot_executor.explanation.report import explain
from sot_executor.graph import FunctionGraph
from sot_executor.static.export import export
from sot_executor.vm.markers import force_dynamic, not_to_static

__all__ = [
    "ExportError",
    "FunctionGraph",
    "GraphBreakError",
    "InternalError",
    "SotExtraInfo",
    "TranslationWarning",
    "enabled",
    "explain",
    "export",
    "force_dynamic",
    "not_to_static",
    "psdb",
    "reset",
    "stats",
    "symbolic_translate",
    "to_static",
]

builtin_names.bind_in("sot_env", "sot_executor", "sot_guards", "sot_hook")
