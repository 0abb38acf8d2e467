"""A program as object code, and loading that. Nothing here needs the rest of the compiler."""

from __future__ import annotations

import marshal
from collections.abc import Mapping
from typing import NamedTuple

from sot_kernels.runtime import disk_cache, jit
from sot_kernels.runtime.jit import Code
from sot_kernels.runtime.memory_pool import pool_functions
from sot_kernels.runtime.sources import COMPILER
from sot_kernels.runtime.thread_pool import Team


class Entries(NamedTuple):
    """What a host calls, with or without the GIL. The first two return a `Status`.

    - `measure(int64* sizes, int64* results)` must come first, if the program has named sizes. It tests the conditions
      on them, and gives the shape of each parameter and output, one after another, and then a rough count of the
      instructions in a run. `sizes` follows `program.size_names`.
    - `run(void** buffers, int64* sizes)` takes the dense memory of the parameters and then of the outputs.
      An updated parameter must overlap no other.
    """

    run: Code
    measure: Code | None
    acquire: Code  # these two are the memory pool's
    release: Code


class Binary(NamedTuple):
    """Plain data, which holds no address of any process."""

    key: str  # in the disk cache; empty if the program has none
    objects: list[bytes]
    entries: list[str]  # the symbols of those among "run", "task" and "measure" that it has
    measured: tuple[int, ...]  # what `measure` gives, with 0 for what varies

    @classmethod
    def read(cls, key: str) -> Binary | None:
        """From the disk cache that is in use."""
        return cls(key, *marshal.loads(found)) if key and (found := disk_cache.read(key)) else None

    def write(self) -> None:
        if self.key and disk_cache.in_use() and COMPILER.are_unchanged():
            disk_cache.write(self.key, marshal.dumps(self[1:]))

    def load(self, team: Team | None, more: Mapping[str, Code] | None = None) -> Entries:
        pool = pool_functions()
        imports = {**pool, **(team.functions if team and "task" in self.entries else {}), **(more or {})}
        loaded = jit.load(self.objects, self.entries, imports)
        return Entries(loaded["run"], loaded.get("measure"), pool["acquire"], pool["release"])
