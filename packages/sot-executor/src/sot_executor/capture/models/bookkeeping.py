"""State in Paddle's Python that a first call changes, and that would make the second miss the cache."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from paddle import nn
from paddle.base.unique_name import UniqueNameGenerator

from sot_executor.capture.recording.operands import is_tensor, tensor_ref
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import enter
from sot_executor.capture.vm.registry import Model, Result, models

_generate_name = UniqueNameGenerator.generate
_call_with_hooks = nn.Layer._dygraph_call_func
_upsample = nn.Upsample.forward
# The spellings of a data format that each layer's first call replaces.
_FORMAT_ALIASES: dict[Any, dict[str, str]] = {
    nn.BatchNorm1D._check_data_format: {"NC": "NCHW", "NCL": "NCHW", "NLC": "NHWC"},
    nn.BatchNorm3D._check_data_format: {"NCDHW": "NCHW", "NDHWC": "NHWC"},
}
_DEFAULT_FORMATS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}  # of `Upsample`, by the rank of its first input

# Attention fills in a table of constants on its first call.
if init_config := getattr(sys.modules.get("paddle.nn.functional.sdpa"), "init_config", None):
    init_config()


@models(_generate_name)
def generate_name(t: Trace, generator: Value, key: Value, /) -> Result:
    """Optimizers, `interpolate` and others number a helper on each call, so its number is symbolic from the start."""
    attributes = fields.instance_dict(t, generator)
    counts = attributes and mappings.get_named(t, attributes, "ids")
    if counts and not counts.is_new and t.type_of(counts) is defaultdict and t.type_of(key) is str:
        mappings.expect_count(t, counts, key)
    return enter(t, t.fixed(_generate_name), (generator, key), {})


@models(_call_with_hooks)
def call_with_hooks(t: Trace, layer: Value, /, *args: Value, **kwargs: Value) -> Result:
    """A layer's first call sets `_built`. With nothing to build, every call may as well set it without looking."""
    frame = enter(t, t.fixed(_call_with_hooks), (layer, *args), kwargs)
    attributes = fields.instance_dict(t, layer)
    builds_nothing = classes.inherits(t, t.type_of(layer), "_build_once", nn.Layer)
    if attributes and builds_nothing and not mappings.get_named(t, attributes, "_build_once"):
        mappings.put(t, attributes, dict.__setitem__, const("_built"), const(True))
    return frame


def _check_data_format(method: Callable[..., None]) -> Model:
    canonical = _FORMAT_ALIASES[method].get

    def model(t: Trace, layer: Value, spelling: Value, /) -> Result:
        if t.type_of(spelling) is str and not spelling.known:
            spelling = t.query(canonical, spelling, spelling)
        return enter(t, t.fixed(method), (layer, spelling), {})

    return model


models.add_missing(_FORMAT_ALIASES, _check_data_format)


@models(_upsample)
def upsample(t: Trace, layer: Value, /, *args: Value, **kwargs: Value) -> Result:
    """Its first call replaces a `data_format` of None. Here every call does, so that guards see only the result."""
    frame = enter(t, t.fixed(_upsample), (layer, *args), kwargs)
    attributes = fields.instance_dict(t, layer)
    given = attributes and mappings.get_named(t, attributes, "data_format")
    default = args and is_tensor(args[0].obj) and _DEFAULT_FORMATS.get(len(tensor_ref(t, args[0]).var.shape))
    if attributes and given and default and not (given.known or given.is_new):
        chosen = t.query(_unless_none, given, const(default))
        mappings.put(t, attributes, dict.__setitem__, const("data_format"), chosen)
    return frame


def _unless_none(given: object, default: object) -> object:
    return default if given is None else given
