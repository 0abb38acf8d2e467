"""The processor that code is generated for."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from sot_kernels.adders import has_idle_adders

ALIGNMENT = 64  # of arenas and of the buffers in them, in bytes

_USUAL_L2_BYTES = 512 << 10
_L2_RANGE = 128 << 10, 2 << 20  # a larger cache is shared between cores

_trusted: set[str] = set()


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,+fma"
    l2_bytes: int = _USUAL_L2_BYTES  # of one core
    trusted: tuple[str, ...] = ()  # the instructions that have passed their trial on it
    has_idle_adders: bool = False  # as many additions of 64 bytes can run beside the multiplications

    @staticmethod
    def host() -> Target:
        return _host(tuple(sorted(_trusted)))

    @staticmethod
    def trust(instruction: str) -> None:
        _trusted.add(instruction)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    @property
    def has_cheap_masks(self) -> bool:
        """AVX2 has masked stores too, but on some cores they take dozens of cycles."""
        return self.vector_bytes == 64

    @property
    def prefetches_operands(self) -> bool:
        """Whether a product's tiles prefetch its next panel. A large L2 is better spent on the next steps' weights."""
        return self.is_x86 and self.l2_bytes <= 1 << 20

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


@functools.cache
def _host(trusted: tuple[str, ...]) -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask every operating system
        features = ""
    adders = "+avx512f" in features.split(",") and has_idle_adders()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, _l2_bytes(), trusted, adders)


def _l2_bytes() -> int:
    """Of the first core, so that every run on a machine with two kinds of core plans alike."""
    with suppress(OSError, ValueError):
        kibibytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
        return min(max(kibibytes << 10, _L2_RANGE[0]), _L2_RANGE[1])
    return _USUAL_L2_BYTES
