"""Every reason for which a translation stops before the call is over."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any


class Scope(enum.Enum):
    """How much is left to the interpreter."""

    NOTHING = "split"  # the graph ends, and the next one starts at the same instruction
    STEP = "graph break"  # one call, the *step*
    FRAME = "fallback"
    CALL = "full fallback"  # the rest of every frame; later calls like it are not translated at all


@dataclass(frozen=True, slots=True)
class Reason:
    id: str
    scope: Scope
    what: str
    hint: str = ""
    frameless: bool = False  # the step neither waits nor looks at its callers
    warns: bool = False

    def __call__(self, **details: Any) -> Stop:
        return Stop(self, self.what.format(**details))


class Stop(Exception):
    """A break, a fallback or a split. Whoever raises it has not yet changed anything for this instruction."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class LengthUnknown(Stop):
    """Only data can tell how long the step's result is along `axis`."""

    def __init__(self, stop: Stop, axis: int) -> None:
        super().__init__(stop.reason, str(stop))
        self.axis = axis


class LeftToRun(Stop):
    """The interpreter finishes the frames from `depth` on; or of the frame at `depth`, only the offsets in `loop`."""

    def __init__(self, stop: Stop, depth: int, loop: frozenset[int] | None) -> None:
        super().__init__(stop.reason, str(stop))
        self.depth, self.loop = depth, loop


class StepFailed(Stop):
    """An op was run for real and raised. Running it once more could repeat what it did before failing."""

    def __init__(self, stop: Stop, error: Exception) -> None:
        super().__init__(stop.reason, str(stop))
        self.error = error


REASONS: dict[str, Reason] = {}


def _reason(id: str, scope: Scope, what: str, hint: str = "", **flags: bool) -> Reason:
    if id in REASONS:
        raise ValueError(f"two reasons are named {id}")
    REASONS[id] = Reason(id, scope, what, hint, **flags)
    return REASONS[id]


TENSOR_BRANCH = _reason(
    "tensor-branch",
    Scope.STEP,
    "this condition depends on the data in a tensor",
    "Use paddle.where to keep both outcomes in one graph.",
    frameless=True,
)
TENSOR_VALUE = _reason(
    "tensor-value",
    Scope.STEP,
    "{name} brings the data in a tensor into Python",
    "Keep the value as a tensor, or read it after the translated call.",
    frameless=True,
)
DATA_DEPENDENT_SHAPE = _reason(
    "data-dependent-shape",
    Scope.STEP,
    "the shape of the result of {op} depends on the data in a tensor",
    "A graph holds what a mask selects, until Python asks about its length. Pass other sizes as Python ints.",
    frameless=True,
)
UNKNOWN_OP = _reason("unknown-op", Scope.STEP, "{op} is not in the table of ops that a graph can hold")
OP_ARGUMENT = _reason("op-argument", Scope.STEP, "an op is given a {kind}, which a graph cannot hold")
FAILING_OP = _reason("failing-op", Scope.STEP, "{op} raised {error}")
MARKED_ERROR = _reason("marked-error", Scope.STEP, "{error} is marked with SotExtraInfo(need_breakgraph=True)")
OPAQUE_CALL = _reason(
    "opaque-call",
    Scope.STEP,
    "{name} is not code that the translator can follow",
    "Move the call out of the translated function, if it need not be there.",
)
RECOMPUTE = _reason(
    "recompute",
    Scope.STEP,
    "`recompute` calls its function again in the backward pass, so that function is translated on its own",
    "With use_reentrant=False, its gradients are compiled only if it has no break of its own.",
)
EXPORTED = _reason(
    "exported-model",
    Scope.STEP,
    "this exported model {obstacle}, so Paddle's executor runs it",
    "Call it in evaluation mode, with the dtypes and shapes that it was saved for. Or translate its source.",
)
OPAQUE_OBJECT = _reason("opaque-object", Scope.STEP, "the translator cannot model {what}")
AUTOGRAD = _reason(
    "autograd",
    Scope.STEP,
    "{call} {obstacle} is left to Paddle's engine",
    "The passes are still compiled. For one program, call it with no hook, and no break since the forward pass began.",
)
OPTIMIZER = _reason(
    "optimizer",
    Scope.STEP,
    "this optimizer {obstacle}",
    "An optimizer's first step creates its state, and the next is captured. For `fullgraph`, take the first eagerly.",
)
LEFT_TO_INTERPRETER = _reason(
    "left-to-interpreter",
    Scope.STEP,
    "{name} is marked with force_dynamic or not_to_static",
    "Remove the mark if it was there for Paddle's translator: this one may well capture the code.",
)
REQUESTED_BREAK = _reason("requested-break", Scope.STEP, "psdb.breakgraph() was called", frameless=True)
ABANDONED_GENERATOR = _reason(
    "abandoned-generator",
    Scope.NOTHING,
    "a generator is dropped inside `try` or `with`, and its clean-up must run now",
)
FINALISER = _reason("finaliser", Scope.NOTHING, "an object is dropped here, and its finaliser may have to run now")
FALLIBLE_AFTER_WRITE = _reason(
    "fallible-after-write",
    Scope.NOTHING,
    "{op} can fail, and an earlier write to an input could not be taken back",
)
HANDLER_AFTER_WRITE = _reason(
    "handler-after-write",
    Scope.NOTHING,
    "this block may catch an interrupt or a MemoryError, and an earlier write to an input could not be taken back",
)
SHARED_QUEUE = _reason(
    "shared-queue",
    Scope.NOTHING,
    "other threads are running, so this item is taken from its container between two graphs",
    frameless=True,
)
POLLING_LOOP = _reason("polling-loop", Scope.NOTHING, "another thread or a signal handler changes what this loop reads")
DATA_LOOP = _reason("data-loop", Scope.NOTHING, "a tensor's data steers this loop, so its body is translated once")
PLAIN_DATA = _reason(
    "plain-data",
    Scope.NOTHING,
    "the rest of this function works on a tensor's data in Python, so the interpreter runs it between two graphs",
)
REPEATED_TURN = _reason(
    "repeated-turn",
    Scope.NOTHING,
    "each turn of this loop runs a large model again, so later turns share one graph",
)
PLAIN_PYTHON = _reason(
    "plain-python",
    Scope.NOTHING,
    "this {what} runs for long with no tensor op, so the interpreter runs it between two graphs",
)
RESHAPED_INPUT = _reason(
    "reshaped-input",
    Scope.NOTHING,
    "the shape or dtype of an input was changed in place, and this tensor may share them, as one from `detach` does",
)
FRAME_INSPECTION = _reason(
    "frame-inspection",
    Scope.FRAME,
    "{name} looks at the frame that calls it",
    "Move the call into a small function of its own.",
)
UNSUPPORTED_CODE = _reason("unsupported-code", Scope.FRAME, "the translator does not interpret {what}")
REQUESTED_FALLBACK = _reason("requested-fallback", Scope.FRAME, "psdb.fallback() was called")
ZERO_SIZE = _reason(
    "zero-size",
    Scope.CALL,
    "the input {name} has a dimension of 0",
    "Set SOT_ENABLE_0_SIZE_FALLBACK=0 to compile such calls.",
)
LIMIT = _reason(
    "limit",
    Scope.CALL,
    "the translation passed its limit of {limit}",
    "Translate the body of a long loop, not the function that holds it.",
    warns=True,
)
INTERNAL_ERROR = _reason(
    "internal-error",
    Scope.CALL,
    "internal error, {error}",
    "The result is still eager's. SOT_STRICT_MODE=1 gives a traceback to report.",
    warns=True,
)
