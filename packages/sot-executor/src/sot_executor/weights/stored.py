"""The contents of a frozen weight. They never change, so a graph holds them as a constant."""

from __future__ import annotations

import abc
import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle.base import core

CPU = core.CPUPlace()


class Stored(abc.ABC):
    """`dtype` and `shape` are those of the tensor that it stands for, and `precision` says how that is kept."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    precision: str
    nbytes: int
    note: str  # why it has more bits than were asked for, if it has

    @abc.abstractmethod
    def unpacked(self) -> NDArray[Any]:
        """The values, in new memory."""

    def tensor(self) -> Any:
        """For an op that neither writes it nor lets it out of the graph."""
        return as_tensor(self.unpacked())

    def __deepcopy__(self, memo: dict[int, Any]) -> Stored:
        return self

    def __repr__(self) -> str:
        return f"<{self.name}: {self.precision}{list(self.shape)}>"


class Plain(Stored):
    """Kept as it was given."""

    def __init__(self, name: str, values: NDArray[Any], note: str) -> None:
        """It copies `values` into Paddle's memory, which begins at a cache line."""
        self.array = values_of(core.eager.Tensor(value=values, place=CPU, zero_copy=False, name=name))
        self.name, self.shape, self.nbytes, self.note = name, values.shape, values.nbytes, note
        self.dtype = self.precision = "bfloat16" if values.dtype == "uint16" else values.dtype.name

    def unpacked(self) -> NDArray[Any]:
        return self.array.copy()

    def tensor(self) -> Any:
        return as_tensor(self.array)


def as_tensor(array: NDArray[Any]) -> Any:
    """A tensor in the memory of `array`, which it keeps alive."""
    return core.eager.Tensor(value=array, place=CPU, zero_copy=True, name="frozen")


def values_of(tensor: Any) -> NDArray[Any]:
    """An array in the memory of a tensor on the CPU, which it keeps alive. That of a strided tensor is a copy."""
    if not tensor.size or not tensor.is_contiguous():
        return np.asarray(tensor.numpy())
    memory: Any = (ctypes.c_char * (tensor.size * tensor.element_size())).from_address(tensor.data_ptr())
    memory.owner = tensor
    dtype = str(tensor.dtype).removeprefix("paddle.")
    return np.frombuffer(memory, "uint16" if dtype == "bfloat16" else dtype).reshape(tensor.shape)
