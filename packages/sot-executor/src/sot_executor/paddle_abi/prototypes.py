"""The parameters of Paddle's ops, from the C++ headers that it ships.

A static program names an op's arguments, and `_C_ops` takes them in this order. Python has no other record of it.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

import paddle

_HEADERS = ("api.h", "fused_api.h")
_FUNCTION = re.compile(r"^PADDLE_API (.+?) (\w+)\((.*)\);$", re.MULTILINE)
_PARAMETER = re.compile(r"(?:^|, )(?:const )?([\w:<>]+)&? (\w+)(?=$|,| =)")


class Prototype(NamedTuple):
    parameters: dict[str, str]  # the C++ type of each
    results: int


def prototype(op: str) -> Prototype | None:
    if (found := _declarations().get(op)) is None:
        return None
    results, parameters = found
    return Prototype({name: kind for kind, name in _PARAMETER.findall(parameters)}, results.count(",") + 1)


@functools.cache
def _declarations() -> dict[str, tuple[str, str]]:
    folder = Path(paddle.sysconfig.get_include(), "paddle/phi/api/include")
    text = "".join(path.read_text() for name in _HEADERS for path in folder.glob(name))
    return {name: (results, parameters) for results, name, parameters in _FUNCTION.findall(text)}
