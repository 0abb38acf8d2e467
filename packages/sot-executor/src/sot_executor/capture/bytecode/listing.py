"""A code object's instructions. `dis` takes over twice as long, since it also spells each argument."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

_MINOR = sys.version_info.minor
# The low bits of these arguments are flags.
_SHIFTS = {
    "LOAD_GLOBAL": 1,
    "LOAD_ATTR": _MINOR >= 12,
    "LOAD_SUPER_ATTR": 2,
    "COMPARE_OP": {11: 0, 12: 4}.get(_MINOR, 5),
}
_TABLES: dict[int, Callable[[CodeType], Any]] = {
    **dict.fromkeys(dis.hasconst, lambda code: code.co_consts),
    **dict.fromkeys(dis.hasname, lambda code: code.co_names),
    **dict.fromkeys(dis.hascompare, lambda _: dis.cmp_op),
    dis.opmap.get("CALL_INTRINSIC_1", -1): lambda _: vars(dis)["_intrinsic_1_descs"],
}
_DIRECTIONS = {opcode: -2 if "BACKWARD" in dis.opname[opcode] else 2 for opcode in dis.hasjrel}


@dataclass(slots=True)
class Instruction:
    opname: str
    arg: int
    argval: Any  # the constant, the name or the offset that `arg` stands for
    offset: int
    positions: dis.Positions


def list_instructions(code: CodeType) -> list[Instruction]:
    raw, positions, listing, high = code.co_code, [*code.co_positions()], [], 0
    offsets = [offset for offset in range(0, len(raw), 2) if raw[offset]]  # the others are inline caches
    positions += [()] * (len(raw) // 2 - len(positions))  # type: ignore[list-item]  # generated code may lack them
    for offset, following in zip(offsets, [*offsets[1:], len(raw)], strict=True):
        name = dis.opname[opcode := raw[offset]]
        argval = arg = high | raw[offset + 1]
        high = arg << 8 if opcode == dis.EXTENDED_ARG else 0
        if opcode in _TABLES:
            argval = _TABLES[opcode](code)[arg >> _SHIFTS.get(name, 0)]
        elif opcode in _DIRECTIONS:
            argval = following + _DIRECTIONS[opcode] * arg
        listing.append(Instruction(name, arg, argval, offset, dis.Positions(*positions[offset // 2])))
    return listing
