"""State in Paddle's Python that a first call changes, and that would make the second miss the cache."""

from __future__ import annotations

from collections import defaultdict

from paddle import nn
from paddle.base.unique_name import UniqueNameGenerator

from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import enter
from sot_executor.capture.vm.registry import Result, models

_generate_name = UniqueNameGenerator.generate
_call_with_hooks = nn.Layer._dygraph_call_func


@models(_generate_name)
def generate_name(t: Trace, generator: Value, key: Value, /) -> Result:
    """Optimizers, `interpolate` and others number a helper on each call, so its number is symbolic from the start."""
    attributes = fields.instance_dict(t, generator)
    counts = attributes and mappings.get_named(t, attributes, "ids")
    if counts and not counts.is_fresh and t.type_of(counts) is defaultdict and t.type_of(key) is str:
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
