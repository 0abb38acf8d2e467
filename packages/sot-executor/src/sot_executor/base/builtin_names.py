"""Programs replace built-in functions, with `mock.patch` above all. Our own code must neither call nor miss those."""

from __future__ import annotations

import builtins
import sys

NAMESPACE = vars(builtins)

# Shells, debuggers and tests replace these as a matter of course.
_FREE_TO_REPLACE = frozenset("breakpoint copyright credits exit help input license open print quit".split())
_ORIGINALS = {
    name: obj
    for name, obj in NAMESPACE.items()
    if getattr(obj, "__module__", None) == "builtins" and not name.startswith("_") and name not in _FREE_TO_REPLACE
}


def bind_in(*packages: str) -> None:
    """Make the originals globals of these packages' modules, where they are found first."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            vars(module).update(_ORIGINALS | vars(module))


def are_intact() -> bool:
    """If not, nothing is translated: the translator also uses the standard library, which would call the new ones."""
    return all(NAMESPACE.get(name) is obj for name, obj in _ORIGINALS.items())
