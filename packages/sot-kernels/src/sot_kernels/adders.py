"""Whether a core adds vectors in units of their own, beside its multipliers. No feature bit tells, so it is timed.

Such a core runs a loop of multiplications no slower if as many additions join them. Any other takes twice as long.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable

import llvmlite.binding as llvm

_SUMS = 12  # of each kind: enough to hide the latency
_TURNS = 4000  # some ten microseconds, so that most rounds meet no interrupt
_ROUNDS = 30
_MIDWAY = 1.5  # between the two kinds of core


@functools.cache
def has_idle_adders() -> bool:
    """Needs AVX-512."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    products = [f"vfmadd231ps %zmm30, %zmm31, %zmm{n}" for n in range(_SUMS)]
    sums = [f"vaddps %zmm30, %zmm31, %zmm{_SUMS + n}" for n in range(_SUMS)]
    loops = {"alone": products, "beside": [line for pair in zip(products, sums, strict=True) for line in pair]}
    module = llvm.parse_assembly("".join(_loop(*item) for item in loops.items()), llvm.create_context())
    machine = llvm.Target.from_default_triple().create_target_machine(features="+avx512f", opt=0)
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        functions = [ctypes.PYFUNCTYPE(None)(engine.get_function_address(name)) for name in loops]
        rounds = [[_nanoseconds(function) for function in functions] for _ in range(_ROUNDS)]
    alone, beside = map(min, zip(*rounds, strict=True))
    return bool(beside < _MIDWAY * alone)


def _loop(name: str, body: list[str]) -> str:
    """Every register that it uses is the caller's to save."""
    zeros = [f"vpxord %zmm{n}, %zmm{n}, %zmm{n}" for n in range(32)]  # a subnormal number would be slow
    lines = "; ".join([*zeros, f"mov $${_TURNS}, %eax", "1:", *body, "dec %eax", "jnz 1b", "vzeroupper"])
    return f'define void @{name}() {{ call void asm sideeffect "{lines}", "~{{eax}}"() ret void }}\n'


def _nanoseconds(function: Callable[[], None]) -> int:
    start = time.perf_counter_ns()
    function()
    return time.perf_counter_ns() - start
