"""What the package offers by name."""

from sot_kernels import ops
from sot_kernels.compiler import Executable, compile_program
from sot_kernels.ir.precisions import PRECISIONS, Packing
from sot_kernels.ir.primitives import IRError
from sot_kernels.ir.program import CheckError, Program, evaluate, verify
from sot_kernels.ir.sizes import Dim, Size, dim, volume
from sot_kernels.ir.values import Value, param
from sot_kernels.packing import PackedMatrix
from sot_kernels.runtime.disk_cache import DiskCache
from sot_kernels.runtime.thread_pool import OwnTeam, Team
from sot_kernels.target import Target

__all__ = [
    "PRECISIONS",
    "CheckError",
    "Dim",
    "DiskCache",
    "Executable",
    "IRError",
    "OwnTeam",
    "PackedMatrix",
    "Packing",
    "Program",
    "Size",
    "Target",
    "Team",
    "Value",
    "compile_program",
    "dim",
    "evaluate",
    "ops",
    "param",
    "verify",
    "volume",
]
