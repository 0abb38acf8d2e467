"""Refusing the methods that would change a frozen layer, or any layer within it."""

from __future__ import annotations

from typing import Any, NoReturn

from paddle import nn

from sot_executor.weights.loans import refusal

_CHANGING = "train set_state_dict set_dict load_dict load_state_dict to astype _to_impl _apply"


class Refusal:
    def __init__(self, method: str) -> None:
        self.method = method

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"{self.method}() is not allowed")

    def __deepcopy__(self, memo: dict[int, Any]) -> Refusal:
        return self


_REFUSALS = {method: Refusal(method) for method in _CHANGING.split()}


def lock(layer: nn.Layer) -> None:
    """Put one layer in evaluation mode for good. Its class stays, since models test the types of their layers."""
    vars(layer).update(_REFUSALS, training=False)
