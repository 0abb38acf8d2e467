"""The stored form of a frozen layer, which depends on no processor.

It is a format number, the classes and functions that the layer refers to, a pickle of the rest, the bytes of each
array, and a checksum. The caller's own pickler stores the classes, so that cloudpickle can send them by value.
"""

from __future__ import annotations

import functools
import io
import pickle
import zlib
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn
from paddle.base.framework import EagerParamBase

from sot_executor.backends.choices import native_backend
from sot_executor.base.errors import FrozenError
from sot_executor.freezing.locks import Refusal
from sot_executor.weights.loans import FrozenParameter, Ledger, Weight
from sot_executor.weights.stored import Plain, Stored
from sot_executor.weights.table import WeightTable

FORMAT = 1
_PROTOCOL = 4


def dumps(layer: nn.Layer, original: type) -> tuple[Any, ...]:
    """The arguments of `loads`, which gives a layer of the class `original`."""
    pickler = _Pickler(stream := io.BytesIO(), layer, original)
    pickler.dump(vars(layer))
    parts = [stream.getvalue(), *pickler.arrays]
    return FORMAT, pickler.code, parts, _checksum(parts)


def loads(number: int, *state: Any) -> nn.Layer:
    if number != FORMAT:
        raise FrozenError(f"this frozen layer is stored in format {number!r}, and this version reads format {FORMAT}")
    match state:
        case [type() as original, *_] as code, [*parts], checksum if (
            all(type(part) is bytes for part in parts) and _checksum(parts) == checksum
        ):
            layer: nn.Layer = object.__new__(original)
            vars(layer).update(_Unpickler(layer, code, parts).read())
            return layer
    raise FrozenError("this pickle of a frozen layer is damaged: its checksum does not match")


def _checksum(parts: Sequence[bytes]) -> int:
    return functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, len(parts))


class _Pickler(pickle.Pickler):
    """Our own objects are tuples that begin with a key of `_Unpickler.makers`, so no stored form names our classes."""

    def __init__(self, stream: io.BytesIO, layer: nn.Layer, original: type) -> None:
        super().__init__(stream, _PROTOCOL)
        self._layer = layer
        self.code: list[Any] = [original]
        self.arrays: list[bytes] = []
        self._records: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # each keeps its object, and so its id

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if id(obj) not in self._records:
            if (record := self._record(obj)) is None:
                return None
            self._records[id(obj)] = obj, (len(self._records), *record)
        return self._records[id(obj)][1]

    def _record(self, obj: Any) -> tuple[Any, ...] | None:
        if obj is self._layer:
            return ("layer",)
        if isinstance(obj, (type, FunctionType)):
            self.code.append(obj)
            return "code", len(self.code) - 1
        if isinstance(obj, (Ledger, WeightTable, Weight, Stored)):
            return self._weights(obj)
        if isinstance(obj, Refusal):
            return "refusal", obj.method
        if isinstance(obj, FrozenParameter):
            return "loan", obj.frozen_weight
        if isinstance(obj, paddle.Tensor):  # Paddle cannot pickle the tensor with no values that `nn.LSTM` has
            values = self._array(obj.numpy()) if obj._is_initialized() or obj.place.is_cpu_place() else None
            return "tensor", values, isinstance(obj, EagerParamBase)
        return None

    def _weights(self, obj: Any) -> tuple[Any, ...]:
        if isinstance(obj, WeightTable):
            return "table", obj.listed, obj.unlisted
        if isinstance(obj, Weight):
            return "weight", obj.stored, obj.ledger, obj.name, obj.attributes
        if isinstance(obj, Plain):
            return "plain", obj.name, self._array(obj.array), obj.note
        if isinstance(obj, Ledger):
            return ("ledger",)
        return "packed", obj.name, obj.shape, obj.order, obj.precision, self._array(obj.matrix.words), obj.note

    def _array(self, array: NDArray[Any]) -> tuple[Any, ...]:
        self.arrays.append(array.tobytes())
        return len(self.arrays), array.dtype.str, array.shape


class _Unpickler(pickle.Unpickler):
    def __init__(self, layer: nn.Layer, code: Sequence[Any], parts: Sequence[bytes]) -> None:
        super().__init__(io.BytesIO(parts[0]))
        self._parts = parts
        self._made: dict[int, Any] = {}
        self.makers: dict[str, Any] = {
            "layer": lambda: layer,
            "code": code.__getitem__,
            "refusal": Refusal,
            "ledger": Ledger,
            "table": WeightTable,
            "weight": Weight,
            "loan": Weight.lend,
            "plain": lambda name, array, note: Plain(name, self._array(*array), note),
            "packed": self._packed,
            "tensor": self._tensor,
        }

    def persistent_load(self, record: Any) -> Any:
        serial, kind, *arguments = record
        if serial not in self._made:
            self._made[serial] = self.makers[kind](*arguments)
        return self._made[serial]

    def read(self) -> Any:
        try:
            return self.load()
        finally:
            vars(self).clear()  # the makers form a cycle, which would keep the stored bytes until a collection

    def _array(self, position: int, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.frombuffer(self._parts[position], dtype).reshape(shape)

    def _packed(self, name: str, shape: Any, order: Any, precision: str, words: Any, note: str) -> Stored:
        if not native_backend():
            raise FrozenError("this frozen layer has packed weights, which need sot-kernels: install it")
        from sot_executor.weights.packed import Packed

        return Packed.restore(name, shape, order, precision, self._array(*words), note)

    def _tensor(self, values: Any, is_parameter: bool) -> Any:
        tensor = paddle.Tensor() if values is None else paddle.to_tensor(self._array(*values), place=paddle.CPUPlace())
        return EagerParamBase.from_tensor(tensor, trainable=False) if is_parameter else tensor  # type: ignore[no-untyped-call]
