"""`PyLayer`: its `forward` is translated like any other code, and one node attaches its `backward`."""

from __future__ import annotations

from paddle.base import core

from sot_executor.ops.autograd import attach_backward
from sot_executor.ops.recording import record
from sot_executor.polyfills import tensors
from sot_executor.vm.registry import models, substitutes

substitutes.add([vars(core.eager.PyLayer)["apply"]], tensors.apply_py_layer)
models.add([attach_backward], lambda t, /, *args: record(t, "py_layer", attach_backward, args))
