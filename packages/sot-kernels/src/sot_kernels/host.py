"""For hosts that call compiled programs from machine code of their own, with no C compiler."""

from sot_kernels.building import Request
from sot_kernels.codegen.emitter import Function, Int, Reg, Variable
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.codegen.status import Status
from sot_kernels.ir.values import ORIGIN
from sot_kernels.profiler import Profiler
from sot_kernels.runtime.batch import Batch
from sot_kernels.runtime.jit import Code, link
from sot_kernels.runtime.memory_pool import pool_functions
from sot_kernels.runtime.workers import Worker, spare_cores
from sot_kernels.target import ALIGNMENT

__all__ = [
    "ALIGNMENT",
    "ORIGIN",
    "Batch",
    "Code",
    "Function",
    "Int",
    "Profiler",
    "Reg",
    "Request",
    "Status",
    "Variable",
    "Worker",
    "lane_mask",
    "link",
    "pool_functions",
    "spare_cores",
]
