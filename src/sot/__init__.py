"""A just-in-time compiler for PaddlePaddle: `fast = sot.symbolic_translate(model)`."""

import importlib
import sys
from typing import TYPE_CHECKING

from sot_env import override, settings

if TYPE_CHECKING:
    from sot_executor import (
        ExportError,
        FrozenError,
        FunctionGraph,
        GraphBreakError,
        InternalError,
        SotExtraInfo,
        TranslationWarning,
        enabled,
        explain,
        export,
        force_dynamic,
        freeze,
        not_to_static,
        psdb,
        reset,
        stats,
        symbolic_translate,
        to_static,
    )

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
    "override",
    "psdb",
    "reset",
    "settings",
    "stats",
    "symbolic_translate",
    "to_static",
]


def _load() -> None:
    executor = importlib.import_module("sot_executor")
    globals().update({name: getattr(executor, name) for name in executor.__all__})


if "paddle" in sys.modules:
    _load()
elif not TYPE_CHECKING:
    # Paddle reads the environment as it loads, so the program, and not sot, decides when that happens.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'sot' has no attribute {name!r}")
        _load()
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
