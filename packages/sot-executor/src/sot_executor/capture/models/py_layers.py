"""`PyLayer`: its `forward` is translated like any other code, and one node attaches its `backward`.

The guards make the context. So it can be an input of the graph, and take any object after the graph has run.
"""

from __future__ import annotations

from paddle.base import core

from sot_executor.capture.polyfills import tensors
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.registry import models, substitutes
from sot_executor.ops.autograd import PY_LAYER, Context, attach_backward, new_context

substitutes.add([vars(core.eager.PyLayer)["apply"]], tensors.apply_py_layer)


@models(new_context)
def make_context(t: Trace, /) -> Value:
    return t.query(_numbered_context, const(t.tape.next_serial()))


def _numbered_context(serial: int) -> Context:
    """Guards make one object for equal calls, so each call has a number of its own."""
    return new_context()


@models(attach_backward)
def attach(t: Trace, /, *args: Value) -> Value:
    return record(t, PY_LAYER, attach_backward, args)
