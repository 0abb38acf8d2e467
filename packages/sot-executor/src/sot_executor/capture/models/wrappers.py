"""What Paddle's Python wrappers need from the standard library, beyond the builtins."""

from __future__ import annotations

import collections
import logging
from typing import Any

from sot_executor.capture.polyfills import tensors
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import opaque
from sot_executor.capture.vm.registry import Model, models, substitutes

_LEVELS = {logging.Logger.debug: logging.DEBUG, logging.Logger.info: logging.INFO}


def _is_silent(logger: Any, level: int) -> bool:
    return type(logger).isEnabledFor is logging.Logger.isEnabledFor and not logger.isEnabledFor(level)


def _log(method: Any) -> Model:
    """A message below the logger's level does nothing."""

    def model(t: Trace, logger: Value, message: Value, /, *args: Value, **kwargs: Value) -> Value:
        if not t.pin(t.query(_is_silent, logger, const(_LEVELS[method]))):
            raise opaque(method)
        return const(None)

    return model


models.add_missing(_LEVELS, _log)
substitutes.add_missing([vars(collections)["_count_elements"]], lambda _: tensors.count_elements)
