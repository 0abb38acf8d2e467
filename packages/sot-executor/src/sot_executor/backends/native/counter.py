"""How many times native regions have run."""

import ctypes

RUNS = ctypes.c_int64()  # machine code adds to it, holding the GIL


def native_runs() -> int:
    return RUNS.value


def reset_native_runs() -> None:
    RUNS.value = 0
