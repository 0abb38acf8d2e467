"""The one method of a translated layer. It lives here so that translated callers follow it unseen."""

from __future__ import annotations

from typing import Any


def call_layer(self: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    return self._sot_dispatcher(*inputs, **kwargs)
