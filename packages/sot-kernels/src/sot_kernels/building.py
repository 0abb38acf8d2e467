"""From a `Program` to a `Binary`. That depends on nothing but the arguments, so any process can do it, or have done."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sot_kernels.ir.program import Program, verify
from sot_kernels.ir.records import from_record, to_record
from sot_kernels.ir.sizes import Size
from sot_kernels.loops.lowering import fused_loops
from sot_kernels.runtime import disk_cache, jit
from sot_kernels.runtime.batch import Batch
from sot_kernels.runtime.binary import Binary
from sot_kernels.runtime.workers import Worker
from sot_kernels.schedule.parallel import parallelize
from sot_kernels.schedule.pipeline import schedule
from sot_kernels.schedule.plan import Step
from sot_kernels.target import Target

_VALUES_FOR_A_WORKER = 500  # a longer program nearly always has enough text for one


@dataclass(frozen=True)
class Request:
    """All that a `Binary` depends on. Its methods use the disk cache that is in use."""

    program: Program
    target: Target
    is_threaded: bool
    is_timed: bool = False

    @functools.cached_property
    def key(self) -> str:
        if not (disk_cache.in_use() and self._record):
            return ""
        digest = hashlib.sha256(self._record).hexdigest()
        return jit.key_of(f"program {digest} {self.is_threaded} {self.is_timed}", self.target)

    def find(self) -> Binary | None:
        return Binary.read(self.key)

    def build(self, workers: int = 0) -> Binary:
        """At most this many other processes share LLVM's part."""
        with closing(Batch(self.target, workers)) as batch:
            return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Binary]:
        """Run the passes, and give a function that finishes. The batch's workers go on in the meantime."""
        program = self.program
        if len(program.body) > _VALUES_FOR_A_WORKER:  # it loads LLVM while the passes run
            batch.start_worker()
        from sot_kernels import objects  # a process that finds its programs on disk needs no code generator

        nonnegative = verify(program)
        steps, work = scheduled(program, self.target, self.is_threaded)
        measured = measured_sizes(program, work)
        entries, kernels = objects.add_run(batch, program, steps, work, self.is_timed)
        if program.size_names:
            entries.append(objects.add_measure(batch, program, nonnegative, measured))

        def finish() -> Binary:
            known = tuple(x if isinstance(x, int) else 0 for x in measured)
            binary = Binary(self.key, batch.finish([*entries, *kernels]), [x.symbol for x in entries], known)
            binary.write()
            return binary

        return finish

    def build_in(self, worker: Worker) -> Binary | None:
        """All of the work, in another process. None if that fails, for any reason."""
        if self._record and (cache := disk_cache.in_use()):
            with suppress(OSError):
                options = self.target, self.is_threaded, self.is_timed
                built: Binary = worker.call(_build_record, self._record, options, cache.folder, cache.limit)
                binary = built._replace(key=self.key)
                binary.write()  # here, where a failure is reported
                return binary
        return None

    @functools.cached_property
    def _record(self) -> bytes | None:
        return to_record(self.program)


def _build_record(record: bytes, options: tuple[Target, bool, bool], folder: Path, limit: int) -> Binary:
    with disk_cache.DiskCache(folder, limit).in_use():
        return Request(from_record(record), *options).build()


def scheduled(program: Program, target: Target, is_threaded: bool) -> tuple[list[Step], Size]:
    """Every pass up to code generation, and a rough count of the instructions in a run."""
    loops = fused_loops(program)
    steps, work = schedule(loops, target), sum(loop.work for loop in loops)
    return parallelize(steps, work) if is_threaded else steps, work


def measured_sizes(program: Program, work: Size) -> list[Size]:
    return [*(size for value in (*program.params, *program.outputs) for size in value.shape), work]
