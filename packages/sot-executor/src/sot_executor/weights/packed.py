"""Weights in the order that products read them. Importing this needs `sot-kernels`."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sot_executor.weights.stored import Plain, Stored
from sot_kernels import PackedMatrix, Packing, Value, ops
from sot_kernels.arrays import lasting_copy

Axes: TypeAlias = tuple[int, ...]


class Packed(Stored):
    """With its axes in `order`, the weight is `matrix`: the last axis gives the columns, and the others the depth."""

    dtype = "float32"

    def __init__(self, name: str, shape: Axes, order: Axes, matrix: PackedMatrix, note: str) -> None:
        self.name, self.shape, self.order, self.matrix, self.note = name, shape, order, matrix, note
        self.precision, self.nbytes = matrix.precision, matrix.nbytes

    @staticmethod
    def of(name: str, values: NDArray[Any], order: Axes, precision: str, note: str) -> Packed:
        matrix = values.transpose(order).reshape(-1, values.shape[order[-1]])
        return Packed(name, values.shape, order, PackedMatrix.pack(matrix, precision), note)

    @staticmethod
    def restore(name: str, shape: Axes, order: Axes, precision: str, words: NDArray[Any], note: str) -> Packed:
        packing = Packing(precision, math.prod(shape) // shape[order[-1]], shape[order[-1]])
        return Packed(name, shape, order, PackedMatrix(packing, lasting_copy(words.reshape(packing.words))), note)

    def unpacked(self) -> NDArray[Any]:
        ordered = self.matrix.unpack().reshape([self.shape[axis] for axis in self.order])
        return np.ascontiguousarray(ordered.transpose(np.argsort(self.order)))

    def value(self) -> Value:
        matrix = ops.unpack(ops.data(self.matrix.words), self.matrix.packing)
        ordered = ops.reshape(matrix, (self.shape[axis] for axis in self.order))
        return ops.transpose(ordered, np.argsort(self.order).tolist())


def value_of(stored: Stored) -> Value:
    """The weight as a constant of a program."""
    if isinstance(stored, Packed):
        return stored.value()
    assert isinstance(stored, Plain)
    return ops.data(stored.array)
