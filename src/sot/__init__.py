"""A just-in-time compiler for PaddlePaddle: `fast = sot.symbolic_translate(model)`."""

from sot_env import override, settings
from sot_executor import (
    FunctionGraph,
    GraphBreakError,
    InternalError,
    SotExtraInfo,
    TranslationWarning,
    enabled,
    psdb,
    reset,
    stats,
    symbolic_translate,
)

__all__ = [
    "FunctionGraph",
    "GraphBreakError",
    "InternalError",
    "SotExtraInfo",
    "TranslationWarning",
    "enabled",
    "override",
    "psdb",
    "reset",
    "settings",
    "stats",
    "symbolic_translate",
]
