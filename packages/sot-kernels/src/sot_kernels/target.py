"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,+fma"

    @staticmethod
    @functools.cache
    def host() -> Target:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot ask every operating system
            features = ""
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    @property
    def has_cheap_masks(self) -> bool:
        """AVX2 has masked stores too, but AMD's take dozens of cycles."""
        return self.vector_bytes == 64

    @property
    def prefetches_operands(self) -> bool:
        """Whether tiles may, for their own product. That slows Intel's cores, which have only `lookahead`."""
        return self.cpu.startswith("znver")

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32
