"""`PyLayer`: its `forward` is translated like any other code, and one node attaches its `backward`."""

from __future__ import annotations

from paddle.base import core

from sot_executor.ops.autograd import attach_backward
from sot_executor.ops.recording import Recording
from sot_executor.ops.table import RULES
from sot_executor.polyfills import tensors
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Value
from sot_executor.vm.registry import models, substitutes

substitutes.add([vars(core.eager.PyLayer)["apply"]], tensors.apply_py_layer)


@models(attach_backward)
def attach(t: Trace, layer: Value, /, *rest: Value) -> Value:
    t.pin(layer)
    recording = Recording(t, RULES["py_layer"])
    operands = [t.tape.opaque(layer), *map(recording.add, rest)]  # as an input, the class is not kept alive
    return recording.run("py_layer", attach_backward, operands, {}, (layer, *rest), {})
