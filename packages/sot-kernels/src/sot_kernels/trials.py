"""Instructions that this project's machines lack are tried on the user's processor before any product uses them.

A trial runs in another process, where a crash or a wrong answer costs only that instruction.
"""

from __future__ import annotations

import ctypes
import functools
import signal
import sys
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from sot_kernels.compiler import compile_program
from sot_kernels.ir.packed import packed_matmul
from sot_kernels.ir.precisions import Packing, bfloat16_bits
from sot_kernels.ir.program import Program, evaluate
from sot_kernels.ir.sizes import dim
from sot_kernels.ir.values import param
from sot_kernels.runtime.workers import Worker
from sot_kernels.schedule.instructions import Instruction, available
from sot_kernels.target import Target

_SECONDS = 60  # after which a trial counts as hung
_SMALL_L2 = 32 << 10  # so that a shallow product has several K blocks
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@functools.cache
def try_instructions(operand: str) -> None:
    """From now on, `Target.host()` has those that multiply this precision and have passed."""
    for instruction in available(Target.host()):
        if instruction.needs_trial and instruction.operand == operand:
            with suppress(OSError), closing(Worker()) as worker:
                if worker.call(_in_a_worker, instruction) and _is_permitted(instruction):
                    Target.trust(instruction.name)


def is_right(instruction: Instruction, target: Target) -> bool:
    """Whether products with it, of any number of rows, agree with the evaluator."""
    random, packing = np.random.default_rng(0), Packing(instruction.operand, 301, 115)
    weights = random.standard_normal((2, *packing.words), np.float32)
    words = (bfloat16_bits(weights[0]) | bfloat16_bits(weights[1]) >> 16).view(np.int32)  # sound at any precision
    x, matrix = param("float32", (dim("rows"), packing.depth)), param("int32", packing.words)
    program = Program([x, matrix], [packed_matmul(x, matrix, packing)])
    run = compile_program(program, replace(target, l2_bytes=_SMALL_L2, trusted=(instruction.name,)))
    for rows in (*range(1, 19), 45):
        given = random.standard_normal((rows, packing.depth), np.float32)
        (actual,), (expected,) = run(given, words), evaluate(program, given, words)
        if not (np.abs(actual - expected) <= 1e-4 * np.abs(expected).max()).all():
            return False
    return True


def _in_a_worker(instruction: Instruction) -> bool:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(_SECONDS)
    return _is_permitted(instruction) and is_right(instruction, Target.host())


def _is_permitted(instruction: Instruction) -> bool:
    """A process must ask Linux for the matrix unit, whose state enlarges the frame of every signal."""
    if instruction.form != "matrix":
        return True
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)
