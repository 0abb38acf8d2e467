"""Classes of the prelude that have no state, and are too slow to define anew for each program."""

import dataclasses
import enum
from typing import NamedTuple


class Colour(enum.IntEnum):
    RED = 1


class Pair(NamedTuple):
    left: int
    right: int


@dataclasses.dataclass
class Point:
    x: int
    y: int = 2
