"""A compiled program, to call from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from sot_kernels.building import Request, measured_sizes, scheduled
from sot_kernels.codegen.status import Status
from sot_kernels.constants import fold
from sot_kernels.ir.primitives import Array
from sot_kernels.ir.program import CheckError, Program, bind_sizes, verify
from sot_kernels.ir.sizes import Dim, Size, resolve
from sot_kernels.runtime.jit import Code
from sot_kernels.runtime.thread_pool import Team
from sot_kernels.schedule.plan import Step
from sot_kernels.schedule.printing import format_steps
from sot_kernels.target import Target

_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


def plan(program: Program, target: Target | None = None) -> list[Step]:
    """Every pass up to code generation, for one thread."""
    return scheduled(program, target or Target.host(), is_threaded=False)[0]


def compile_program(program: Program, target: Target | None = None, team: Team | None = None) -> Executable:
    """Compile for this processor, or for a `target` whose instructions it also has.

    Without a thread pool in `team`, the program runs on the calling thread alone.
    """
    return Executable(program, target or Target.host(), team)


class Executable:
    """Call it with NumPy arrays, from any number of threads. Other hosts call the `entries` of its `binary`."""

    def __init__(self, program: Program, target: Target, team: Team | None = None, lap: Code | None = None) -> None:
        """`lap` is for a `Profiler`."""
        self.program, self._constants = fold(program, target)  # whose last parameters they are
        self._target, self._team = target, team
        request = Request(self.program, target, is_threaded=bool(team), is_timed=bool(lap))
        self.binary = request.find() or request.build()
        self.entries = self.binary.load(team, {"lap": lap} if lap else {})

    @property
    def run(self) -> Code:
        return self.entries.run

    @property
    def measure(self) -> Code | None:
        return self.entries.measure

    @property
    def measured(self) -> list[Size]:
        """What `measure` computes, as expressions."""
        return measured_sizes(self.program, self._scheduled[1])

    @property
    def steps(self) -> list[Step]:
        return self._scheduled[0]

    @cached_property
    def _scheduled(self) -> tuple[list[Step], Size]:
        return scheduled(self.program, self._target, bool(self._team))

    @cached_property
    def _nonnegative(self) -> list[Dim]:
        return verify(self.program)

    def __str__(self) -> str:
        return format_steps(self.steps)

    def __call__(self, /, *arrays: Array, **given: int) -> tuple[Array, ...]:
        """Sizes that are not the length of some array's axis are given by keyword."""
        program, arrays = self.program, (*arrays, *self._constants)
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
