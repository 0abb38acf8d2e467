"""What a compiled program returns."""

import enum


class Status(enum.IntEnum):
    DONE = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2
