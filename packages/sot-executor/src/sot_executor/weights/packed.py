"""Weights in the order that products read them. Importing this needs `sot-kernels`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sot_executor.weights.stored import Plain, Stored
from sot_kernels import PackedMatrix, Packing, Value, ops
from sot_kernels.arrays import lasting_copy


class Packed(Stored):
    """With its axes in `order`, the weight is `matrix`: the last axis gives the columns, and the others the depth."""

    dtype = "float32"

    def __init__(self, name: str, shape: tuple[int, ...], order: tuple[int, ...], matrix: PackedMatrix) -> None:
        self.name, self.shape, self.order, self.matrix = name, shape, order, matrix
        self.precision = matrix.precision

    @staticmethod
    def of(name: str, array: NDArray[Any], order: tuple[int, ...], precision: str) -> Packed:
        ordered = array.transpose(order)
        matrix = ordered.reshape(math.prod(ordered.shape[:-1]), ordered.shape[-1])
        return Packed(name, array.shape, order, PackedMatrix.pack(matrix, precision))

    @staticmethod
    def restore(name: str, shape: tuple[int, ...], order: tuple[int, ...], precision: str, words: Any) -> Packed:
        packing = Packing(precision, math.prod(shape) // shape[order[-1]], shape[order[-1]])
        return Packed(name, shape, order, PackedMatrix(packing, lasting_copy(words.reshape(packing.words))))

    @property
    def arrays(self) -> tuple[NDArray[Any], ...]:
        return (self.matrix.words,)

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
