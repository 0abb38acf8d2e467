"""The pipeline, and the compiled program that it ends in."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from sot_kernels.codegen.driver import Driver, Status, emit_measure
from sot_kernels.ir.primitives import Array
from sot_kernels.ir.program import CheckError, Program, bind_sizes, verify
from sot_kernels.ir.sizes import Size, resolve
from sot_kernels.loops.lowering import fused_loops
from sot_kernels.runtime.jit import Code, link
from sot_kernels.runtime.loader import load_kernel
from sot_kernels.runtime.memory_pool import pool_functions
from sot_kernels.runtime.thread_pool import Team
from sot_kernels.schedule.parallel import parallelize
from sot_kernels.schedule.pipeline import schedule
from sot_kernels.schedule.plan import Step
from sot_kernels.schedule.printing import format_steps
from sot_kernels.target import Target

_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


def plan(program: Program, target: Target | None = None) -> list[Step]:
    """Every pass up to code generation, for one thread."""
    return schedule(fused_loops(program), target or Target.host())


def compile_program(program: Program, target: Target | None = None, team: Team | None = None) -> Executable:
    """Compile for this processor, or for a `target` whose instructions it also has.

    Without a thread pool in `team`, the program runs on the calling thread alone.
    """
    return Executable(program, target or Target.host(), team)


class Executable:
    """A compiled program. Call it with NumPy arrays, from any number of threads.

    Other hosts can call its two entry points, which need no GIL and return a `Status`:

    - `measure(int64* sizes, int64* results)` must come first. It tests the conditions on sizes, and gives the
      shape of each parameter and output, one after another, and then a rough count of the instructions in a run.
    - `run(void** buffers, int64* sizes)` takes the dense memory of the parameters and then of the outputs.
      An updated parameter must overlap no other.

    `sizes` follows `program.size_names`. `lap` is for a `Profiler`.
    """

    def __init__(self, program: Program, target: Target, team: Team | None = None, lap: Code | None = None) -> None:
        self.program = program
        self._target = target
        self._nonnegative = verify(program)
        loops = fused_loops(program)
        self._work = sum(loop.work for loop in loops)
        self.steps = schedule(loops, target)
        if team:
            self.steps = parallelize(self.steps, self._work)
        driver, timer = Driver(self.steps, program.size_names, self._work, bool(lap)), {"lap": lap} if lap else {}
        kernels = {name: load_kernel(kernel, target) for kernel, name in driver.kernels.items()} | timer
        if team and driver.task:
            kernels = {"task": link(driver.task, target, team.functions | kernels), **team.functions, **timer}
        self.run: Code = link(driver.fn, target, pool_functions() | kernels)

    @cached_property
    def measured(self) -> list[Size]:
        """What `measure` computes. A host can skip the call if the program has no named sizes."""
        return [*(size for value in (*self.program.params, *self.program.outputs) for size in value.shape), self._work]

    @cached_property
    def measure(self) -> Code:
        return link(emit_measure(self.program.size_names, self._nonnegative, self.measured), self._target)

    def __str__(self) -> str:
        return format_steps(self.steps)

    def __call__(self, /, *arrays: Array, **given: int) -> tuple[Array, ...]:
        """Sizes that are not the length of some array's axis are given by keyword."""
        program = self.program
        sizes = bind_sizes(program, arrays, given)
        shapes = self.output_shapes(sizes)
        updated = [position for position, value in enumerate(program.params) if value in program.updates]
        if not all(arrays[position].flags.writeable for position in updated):
            raise ValueError("the program updates an array that is read-only")
        dense = [np.require(array, requirements=("C", "A")) for array in arrays]
        for position in updated:
            if any(np.may_share_memory(dense[position], other) for other in dense[:position] + dense[position + 1 :]):
                dense[position] = dense[position].copy()
        outputs = tuple(np.empty(shape, value.dtype) for shape, value in zip(shapes, program.outputs, strict=True))
        self.run_at([array.ctypes.data for array in (*dense, *outputs)], sizes)
        for position in updated:
            if dense[position] is not arrays[position]:
                arrays[position][...] = dense[position]
        return outputs

    def output_shapes(self, sizes: Mapping[str, int]) -> list[list[int]]:
        """Raises `CheckError` if the program cannot run with these sizes."""
        if any(resolve(size, sizes) < 0 for size in self._nonnegative):
            raise CheckError(f"the program cannot run with the sizes {sizes}")
        return [[resolve(size, sizes) for size in value.shape] for value in self.program.outputs]

    def run_at(self, addresses: Sequence[int], sizes: Mapping[str, int]) -> None:
        """`run`, from Python. The caller vouches for the memory, and has called `output_shapes`."""
        names = self.program.size_names
        buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        status = _ENTRY_POINT(self.run.address)(buffers, (ctypes.c_int64 * len(names))(*map(sizes.__getitem__, names)))
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("there is no memory for the program's temporaries")
        if status == Status.CHECK_FAILED:
            raise CheckError("a check of the program failed")
