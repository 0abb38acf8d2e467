"""A small tensor IR, and its compiler to vectorised machine code.

The names of `api.py` are imported on first use, since loading code that is already compiled needs few of them.
"""

import importlib
from typing import TYPE_CHECKING

import sot_kernels.runtime.sources  # noqa: F401 - it notes when the source was read

if TYPE_CHECKING:
    from sot_kernels.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        return getattr(importlib.import_module("sot_kernels.api"), name)
