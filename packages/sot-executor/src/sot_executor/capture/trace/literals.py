"""Literals: immutable objects with no parts, such as numbers and dtypes, which guards compare by equality."""

from __future__ import annotations

import re
from types import CodeType, EllipsisType, NoneType, NotImplementedType

import numpy as np
from paddle.base import core

from sot_executor.base.cpython import Types

_NUMPY_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]

SINGLETONS = Types(NoneType, bool, EllipsisType, NotImplementedType)
BUILTIN_LITERALS = SINGLETONS | (int, float, complex, str, bytes, range, CodeType, re.Pattern, re.Match)
NUMPY_SCALARS = Types(*(np.dtype(code).type for code in _NUMPY_CODES))
NUMPY_LITERALS = NUMPY_SCALARS | (type(np.dtype(scalar)) for scalar in NUMPY_SCALARS | [np.object_])
LIMITS = Types(np.finfo, np.iinfo, core.finfo, core.iinfo)
PLACES = Types(core.Place, *core.Place.__subclasses__())
PADDLE_LITERALS = PLACES | (core.DataType, core.VarDesc.VarType, core.AmpLevel)
LITERAL_TYPES = BUILTIN_LITERALS | NUMPY_LITERALS | PADDLE_LITERALS | LIMITS

_LITERAL_IDS = frozenset(map(id, LITERAL_TYPES))


def is_literal_type(cls: type) -> bool:
    return id(cls) in _LITERAL_IDS


def is_literal(obj: object) -> bool:
    """Whether `obj` is a literal, or a tuple or frozenset of literals."""
    if type(obj) is tuple or type(obj) is frozenset:
        return all(map(is_literal, obj))
    return id(type(obj)) in _LITERAL_IDS
