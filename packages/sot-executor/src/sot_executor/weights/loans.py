"""Lending a frozen weight to eager code, as a tensor that lasts while someone holds it.

A write to such a tensor would reach no graph. Its own methods refuse to write. Paddle's ops and the tensor's views
cannot be made to, so a loan is audited while it lasts and when it ends, and the layer's next use reports a write.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.framework import EagerParamBase

from sot_executor.base.errors import FrozenError
from sot_executor.weights.stored import CPU, Stored

_SAMPLES = 64


def refusal(what: str) -> FrozenError:
    return FrozenError(f"{what}: a frozen layer cannot change. Change the original, and call sot.freeze again.")


class Ledger:
    """The loans of one frozen layer."""

    def __init__(self) -> None:
        self.open: dict[int, weakref.ref[_Loan]] = {}  # by the id of each weight
        self.overwritten: list[str] = []  # weights, until the user has been told

    def is_intact(self) -> bool:
        """A guard calls this, and there is seldom a loan."""
        if self.open:
            for reference in list(self.open.values()):
                if loan := reference():
                    loan.audit()
        return not self.overwritten

    def loan_of(self, weight: Weight) -> _Loan | None:
        reference = self.open.get(id(weight))
        return reference() if reference else None

    def report(self) -> None:
        if names := list(self.overwritten):
            del self.overwritten[: len(names)]
            raise refusal(f"a write to {', '.join(dict.fromkeys(names))} has had no effect")

    def __deepcopy__(self, memo: dict[int, Any]) -> Ledger:
        return Ledger()


class Weight:
    """A parameter of a frozen layer. `name` is Paddle's for the original, and `attributes` were set on that."""

    def __init__(self, stored: Stored, ledger: Ledger, name: str, attributes: dict[str, Any]) -> None:
        self.stored, self.ledger, self.name, self.attributes = stored, ledger, name, attributes
        # The tracer takes a new tensor to have no attributes of its own, so they go in its class.
        self._class = type(FrozenParameter.__name__, (FrozenParameter,), attributes) if attributes else FrozenParameter

    def blank(self) -> FrozenParameter:
        """A tensor that `fill` can make a loan of."""
        tensor: FrozenParameter = paddle.Tensor.__new__(self._class)
        paddle.Tensor.__init__(tensor)
        return tensor

    def lend(self) -> Any:
        """The same tensor for as long as it lives, so that tied weights are one object."""
        if loan := self.ledger.loan_of(self):
            loan.audit()
        self.ledger.report()
        loan = self.ledger.loan_of(self) or _Loan(self)
        return loan.attach(self.blank()) if (tensor := loan.tensor()) is None else tensor

    def fill(self, tensor: FrozenParameter) -> None:
        _Loan(self).attach(tensor)

    def __repr__(self) -> str:
        return repr(self.stored)


class _Loan:
    """It owns the unpacked values, so it lives until the last view of the tensor has gone."""

    def __init__(self, weight: Weight) -> None:
        self.weight, self._values = weight, np.require(weight.stored.unpacked(), requirements="C")
        self.__array_interface__ = self._values.__array_interface__
        raw = self._values.reshape(-1).view(np.uint8)
        self._words: NDArray[Any] = raw.view(f"u{max(size for size in (1, 2, 4, 8) if not raw.size % size)}")
        self._samples = self._words[:: self._words.size // _SAMPLES + 1]
        self._sum = self._words.sum()
        self.tensor: Callable[[], Any] = lambda: None

    def attach(self, tensor: Any) -> Any:
        name = self.weight.name
        paddle.Tensor.__init__(tensor, value=np.asarray(self), place=CPU, zero_copy=True, name=name, persistable=True)
        object.__setattr__(tensor, "_loan", self)
        self._signs, self.tensor = self._signs_of(tensor), weakref.ref(tensor)
        self.weight.ledger.open[id(self.weight)] = weakref.ref(self)
        return tensor

    def _signs_of(self, tensor: Any) -> tuple[Any, ...]:
        return tensor.inplace_version, tensor._is_initialized() and tensor.data_ptr(), self._samples.tobytes()

    def audit(self) -> None:
        """A tensor that has been written gets its values back."""
        if self.has_changed(tensor := self.tensor()) and tensor is not None:
            _Loan(self.weight).attach(tensor)

    def has_changed(self, tensor: Any) -> bool:
        """If so, that is noted once, and the loan is over. Views that outlive the tensor leave only the slow test."""
        if self._sum is None:
            return False
        if self._words.sum() == self._sum if tensor is None else self._signs_of(tensor) == self._signs:
            return False
        self._sum = None
        self.weight.ledger.overwritten.append(self.weight.stored.name)
        self._close()
        return True

    def _close(self) -> None:
        if self.weight.ledger.loan_of(self.weight) in (None, self):
            self.weight.ledger.open.pop(id(self.weight), None)

    def __del__(self) -> None:
        if hasattr(self, "_signs"):
            self.has_changed(None)
            self._close()


class FrozenParameter(EagerParamBase):
    """What reading a weight of a frozen layer gives. Copies of it are ordinary tensors."""

    __slots__ = ("_loan",)
    _loan: _Loan
    optimize_attr = regularizer = do_model_average = _init_func = _init_op_creator = None
    is_distributed = need_clip = False

    @property
    def frozen_weight(self) -> Weight:
        return self._loan.weight

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"{self.frozen_weight.stored.name} cannot be written")

    def get_tensor(self) -> Any:
        """Paddle's result only points into this tensor, which no layer keeps alive."""
        weakref.finalize(dense := super().get_tensor(), id, self).atexit = False
        return dense

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in ("stop_gradient", "trainable", "requires_grad") and getattr(self, name) == value):
            self._refuse()

    def __del__(self) -> None:
        if loan := getattr(self, "_loan", None):
            loan.has_changed(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Within a copy of the layer it is a weight of that copy."""
        weight = self._loan.weight
        if id(weight.ledger) in memo:
            return copy.deepcopy(weight, memo).lend()
        return EagerParamBase.from_tensor(paddle.assign(self), trainable=False)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.detach().__reduce_ex__(protocol)


_WRITERS = "set_value __setitem__ _clear _clear_data _clear_dataptr _inplace_assign _set_impl"
for _name in dir(EagerParamBase):
    _is_in_place = _name.endswith("_") and not _name.startswith("_") and callable(getattr(EagerParamBase, _name))
    if _is_in_place or _name in _WRITERS.split():
        setattr(FrozenParameter, _name, FrozenParameter._refuse)
