"""What `exchange` does, through Tensor's Python methods: for a Paddle without the DLPack C exchange API."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from sot_executor.backends.native.counter import RUNS
from sot_kernels import CheckError, Executable

_LARGEST_SIZE = 2**31


def bind(executable: Executable, numbers: int) -> Callable[..., tuple[Any, ...] | None]:
    program = executable.program
    names, tensor_params = program.size_names, program.params[numbers:]
    first_tensor = len(names) + numbers
    updated = [position for position, value in enumerate(tensor_params) if value in program.updates]
    itemsizes = [np.dtype(value.dtype).itemsize for value in tensor_params]
    dtypes = [getattr(paddle, value.dtype) for value in program.outputs]
    empty, place = paddle._C_ops.empty, paddle.CPUPlace()

    def region(*args: Any) -> tuple[Any, ...] | None:
        sizes, tensors = dict(zip(names, args, strict=False)), args[first_tensor:]
        if any(abs(size) > _LARGEST_SIZE for size in sizes.values()) or not all(x.is_contiguous() for x in tensors):
            return None
        starts = [x.data_ptr() for x in tensors]
        if updated:
            spans = [(start, start + int(x.size) * n) for start, x, n in zip(starts, tensors, itemsizes, strict=True)]
            if any(sum(low < spans[i][1] and spans[i][0] < high for low, high in spans) > 1 for i in updated):
                return None
        if not all(starts):
            return None
        floats = [ctypes.c_double(number) for number in args[len(names) : first_tensor]]
        try:
            shapes = executable.output_shapes(sizes)
            outputs = tuple(empty(shape, dtype, place) for shape, dtype in zip(shapes, dtypes, strict=True))
            executable.run_at([*map(ctypes.addressof, floats), *starts, *(x.data_ptr() for x in outputs)], sizes)
        except (CheckError, MemoryError):
            return None
        RUNS.value += 1
        return outputs

    return region
