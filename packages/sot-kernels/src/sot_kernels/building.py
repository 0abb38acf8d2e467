"""From a `Program` to a `Binary`. That depends on nothing but the arguments, so any process can do it, or have done."""

from __future__ import annotations

import functools
import hashlib
import itertools
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sot_kernels.codegen.calls import as_call, as_general_call
from sot_kernels.codegen.driver import Driver, emit_measure
from sot_kernels.codegen.emitter import Function
from sot_kernels.codegen.kernels import emit_kernel
from sot_kernels.codegen.nest import Callee
from sot_kernels.ir.program import Program, verify
from sot_kernels.ir.records import from_record, to_record
from sot_kernels.ir.sizes import Size, estimate
from sot_kernels.loops.lowering import fused_loops
from sot_kernels.loops.steps import Loop
from sot_kernels.runtime import disk_cache, jit
from sot_kernels.runtime.batch import Batch, Unit
from sot_kernels.runtime.binary import Binary
from sot_kernels.runtime.workers import Worker
from sot_kernels.schedule import costs
from sot_kernels.schedule.parallel import parallelize
from sot_kernels.schedule.pipeline import schedule
from sot_kernels.schedule.plan import Step
from sot_kernels.target import Target

_KEPT_IN_MEMORY = 1024  # kernels: a function that is translated again mostly needs the same ones
_VALUES_FOR_A_WORKER = 500  # a longer program nearly always has enough text for one
_UNNAMED = "unnamed.function"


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
        binary = self._build(workers)
        binary.write()
        return binary

    def _build(self, workers: int) -> Binary:
        program, target = self.program, self.target
        with closing(Batch(target, workers)) as batch:
            if len(program.body) > _VALUES_FOR_A_WORKER:  # it loads LLVM while the passes run
                batch.start_worker()
            nonnegative = verify(program)
            steps, work = scheduled(program, target, self.is_threaded)
            measured = measured_sizes(program, work)

            @functools.cache
            def symbol(kernel: Callee) -> str:
                units = _units(kernel, target)
                for unit in units:
                    batch.add(unit)
                return units[-1].symbol

            is_large = len(steps) >= costs.STEPS_WORTH_SHARING and estimate(work) >= costs.WORK_WORTH_SHARING
            call = functools.partial(as_general_call, target=target) if is_large else as_call
            driver = Driver(steps, program, work, call, symbol, self.is_timed)
            measure = emit_measure(program.size_names, nonnegative, measured) if program.size_names else None
            for name, function in {"measure": measure, "run": driver.fn, "task": driver.task}.items():
                if function:
                    batch.add(Unit(name, jit.module_of(function, name, is_tuned=False)))
            return Binary(self.key, batch.finish(), tuple(x if isinstance(x, int) else 0 for x in measured))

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
        return Request(from_record(record), *options)._build(0)


def scheduled(program: Program, target: Target, is_threaded: bool) -> tuple[list[Step], Size]:
    """Every pass up to code generation, and a rough count of the instructions in a run."""
    loops = fused_loops(program)
    steps, work = schedule(loops, target), sum(loop.work for loop in loops)
    return parallelize(steps, work) if is_threaded else steps, work


def measured_sizes(program: Program, work: Size) -> list[Size]:
    return [*(size for value in (*program.params, *program.outputs) for size in value.shape), work]


@functools.lru_cache(_KEPT_IN_MEMORY)
def _units(kernel: Callee, target: Target) -> list[Unit]:
    """All that it calls, and then the kernel."""
    if not isinstance(kernel, Loop):
        return [_unit(kernel.emit(target), {}, is_tuned=True)]
    fn, callees = emit_kernel(kernel, target)
    needed = {name: _units(callee, target) for callee, name in callees.items()}
    symbols = {name: units[-1].symbol for name, units in needed.items()}
    return [*itertools.chain(*needed.values()), _unit(fn, symbols, is_tuned=False)]


def _unit(function: Function, callees: dict[str, str], is_tuned: bool) -> Unit:
    """A function is named after its text, so that equal ones are one, within a program and on disk."""
    text = jit.module_of(function, _UNNAMED, is_tuned)
    for name, symbol in callees.items():
        text = text.replace(f"@{name}(", f"@{symbol}(")
    symbol = "kernel_" + hashlib.sha256(text.encode()).hexdigest()[:32]
    return Unit(symbol, text.replace(_UNNAMED, symbol))
