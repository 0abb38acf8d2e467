"""Atoms: objects that are nothing but their value, so that guards compare them by equality."""

from __future__ import annotations

import re
from types import CodeType, EllipsisType, NoneType, NotImplementedType
from typing import Any

import numpy as np
from paddle.base import core

SINGLETONS = frozenset({NoneType, bool, EllipsisType, NotImplementedType})
BUILTIN_ATOMS = SINGLETONS | {int, float, complex, str, bytes, range, CodeType, re.Pattern, re.Match}
NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
NUMPY_ATOMS = NUMPY_SCALARS | {type(np.dtype(scalar)) for scalar in NUMPY_SCALARS | {np.object_}}
LIMITS = frozenset({np.finfo, np.iinfo, core.finfo, core.iinfo})
PLACES = frozenset({core.Place, *core.Place.__subclasses__()})
PADDLE_ATOMS = PLACES | {core.DataType, core.VarDesc.VarType, core.AmpLevel}
ATOMS: frozenset[Any] = frozenset(BUILTIN_ATOMS | NUMPY_ATOMS | PADDLE_ATOMS | LIMITS)

_ATOM_IDS = frozenset(map(id, ATOMS))


def is_atom_type(cls: type) -> bool:
    return id(cls) in _ATOM_IDS  # hashing the class could run a metaclass's code


def is_literal(obj: object) -> bool:
    """Whether `obj` is an atom, or is immutable and made of atoms."""
    if type(obj) is tuple or type(obj) is frozenset:
        return all(map(is_literal, obj))
    return is_atom_type(type(obj))
