"""From scheduled steps to object code: a function for each distinct kernel, and those that drive them."""

from __future__ import annotations

import functools
import hashlib
import itertools

from sot_kernels.codegen.calls import as_call, as_general_call
from sot_kernels.codegen.driver import Driver, emit_measure
from sot_kernels.codegen.emitter import Function
from sot_kernels.codegen.kernels import emit_kernel
from sot_kernels.codegen.nest import Callee
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Dim, Size, estimate
from sot_kernels.loops.steps import Loop
from sot_kernels.runtime.batch import Batch, Unit
from sot_kernels.runtime.jit import Effort
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import Step
from sot_kernels.target import Target

_KEPT_IN_MEMORY = 1024  # kernels: a function that is translated again mostly needs the same ones
_UNNAMED = "unnamed.function"


def add_run(
    batch: Batch, program: Program, steps: list[Step], work: Size, is_timed: bool
) -> tuple[list[Unit], list[Unit]]:
    """Gives the entries that drive the steps, and the kernels."""
    kernels: list[Unit] = []

    @functools.cache
    def symbol(kernel: Callee) -> str:
        kernels.extend(map(batch.add, _units(kernel, batch.target)))
        return kernels[-1].symbol

    is_large = len(steps) >= costs.STEPS_WORTH_SHARING and estimate(work) >= costs.WORK_WORTH_SHARING
    call = functools.partial(as_general_call, target=batch.target) if is_large else as_call
    driver = Driver(steps, program, work, call, symbol, is_timed)
    entries = {"run": driver.fn, "task": driver.task}
    return [batch.add_entry(name, fn.text(name)) for name, fn in entries.items() if fn], kernels


def add_measure(batch: Batch, program: Program, nonnegative: list[Dim], measured: list[Size]) -> Unit:
    return batch.add_entry("measure", emit_measure(program.size_names, nonnegative, measured).text("measure"))


@functools.lru_cache(_KEPT_IN_MEMORY)
def _units(kernel: Callee, target: Target) -> list[Unit]:
    """All that it calls, and then the kernel."""
    if not isinstance(kernel, Loop):
        return [_unit(kernel.emit(target), {}, Effort.TUNED)]
    fn, callees = emit_kernel(kernel, target)
    needed = {name: _units(callee, target) for callee, name in callees.items()}
    symbols = {name: units[-1].symbol for name, units in needed.items()}
    return [*itertools.chain(*needed.values()), _unit(fn, symbols, Effort.PLAIN)]


def _unit(function: Function, callees: dict[str, str], effort: Effort) -> Unit:
    """A function is named after its text, so that equal ones are one, within a program and on disk."""
    text = function.text(_UNNAMED, "weak_odr")  # several objects of a program may define it
    for name, symbol in callees.items():
        text = text.replace(f"@{name}(", f"@{symbol}(")
    symbol = "kernel_" + hashlib.sha256(text.encode()).hexdigest()[:32]
    return Unit(symbol, text.replace(_UNNAMED, symbol), effort)
