"""Python bodies for what CPython does in C. The executor interprets them like any other code.

They also run for real, when a graph breaks inside one, so each must be right as plain Python.
Their globals are trusted and never guarded: they import names, not modules.
"""

import os
from pathlib import Path
from types import CodeType

_FOLDER = f"{Path(__file__).parent}{os.sep}"


def owns(code: CodeType) -> bool:
    return code.co_filename.startswith(_FOLDER)
