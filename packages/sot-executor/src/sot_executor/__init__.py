"""The opcode executor, its graphs and its backends. Most users import `sot` instead."""

from sot_executor import psdb
from sot_executor.api import reset, stats, symbolic_translate
from sot_executor.base import builtin_names, store  # noqa: F401 - `store` notes when the source was read
from sot_executor.base.errors import (
    ExportError,
    FrozenError,
    GraphBreakError,
    InternalError,
    SotExtraInfo,
    TranslationWarning,
)
from sot_executor.capture.vm.markers import force_dynamic, not_to_static
from sot_executor.drop_in import to_static
from sot_executor.freezing import freeze
from sot_executor.graph import FunctionGraph
from sot_executor.tools.explain.report import explain
from sot_executor.tools.export import export
from sot_executor.translation.automatic import enabled

__all__ = [
    "ExportError",
    "FrozenError",
    "FunctionGraph",
    "GraphBreakError",
    "InternalError",
    "SotExtraInfo",
    "TranslationWarning",
    "enabled",
    "explain",
    "export",
    "force_dynamic",
    "freeze",
    "not_to_static",
    "psdb",
    "reset",
    "stats",
    "symbolic_translate",
    "to_static",
]

builtin_names.bind_in("sot_env", "sot_executor", "sot_guards", "sot_hook")
