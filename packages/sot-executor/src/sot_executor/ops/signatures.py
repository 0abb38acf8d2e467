"""Binding the arguments of a call to names."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_ALIASES = {
    **dict.fromkeys(("other", "mat2", "tensor"), "y"),
    **dict.fromkeys(("dim", "dims"), "axis"),
    "input": "x",
    "dim1": "axis1",
    "dim2": "axis2",
    "values": "value",
}


@dataclass(frozen=True, slots=True)
class Signature:
    """Written as `"x index; axis=0"`. After the `;` come the attributes, where a tensor stands for its numbers."""

    parameters: tuple[str, ...]
    defaults: Mapping[str, Any]
    operands: frozenset[str] | None  # the parameters before the `;`, if there is one

    @staticmethod
    @functools.cache
    def parse(text: str) -> Signature:
        words = [word.partition("=") for word in text.replace(";", " ").split()]
        names = tuple(name for name, _, _ in words)
        defaults = {name: ast.literal_eval(default) for name, _, default in words if default}
        operands, semicolon, _ = text.partition(";")
        return Signature(names, defaults, frozenset(names[: len(operands.split())]) if semicolon else None)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The arguments in the order of the call, then the defaults. None if one is missing, or is given twice.

        Only `name` and `out=None` are dropped. Further positional arguments are bound to "rest", and further
        keywords, such as `out`, keep their names: a lowering rule declines what it has no parameter for.
        """
        bound = dict(zip(self.parameters, args, strict=False))
        rest = tuple(args[len(bound) :])
        if rest and not (len(rest) == 1 and _is_name(rest[0])):
            bound["rest"] = rest
        for keyword, arg in kwargs.items():
            if (name := _ALIASES.get(keyword, keyword)) in bound:
                return None
            if not (name in ("name", "out") and _is_name(arg)):
                bound[name] = arg
        for name in self.parameters[len(args) :]:
            if name not in bound and name not in self.defaults:
                return None
            bound.setdefault(name, self.defaults.get(name))
        return bound


def _is_name(arg: object) -> bool:
    return arg is None or type(arg) is str
