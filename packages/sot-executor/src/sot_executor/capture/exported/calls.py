"""An operation as a Python expression."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_executor.base.script import Script
from sot_executor.capture.exported.operations import Operation, UnreadableError, Variable
from sot_executor.capture.polyfills import exported
from sot_executor.ops import OPS
from sot_executor.paddle_abi.prototypes import prototype

CONSTANTS = ("full", "full_int_array", "assign_value")
_MOST_FOLDED = 16  # elements
_CPU = core.CPUPlace()


class Speller:
    """Notes the variables that it has mentioned in `used`. `weights` gives Paddle's own names, as `param_0`."""

    def __init__(self, script: Script, weights: Mapping[str, str]) -> None:
        self.used: set[Variable] = set()
        self.script, self._weights = script, weights
        self._literals: dict[tuple[type, str], str] = {}

    def expression(self, operation: Operation) -> str:
        return _SPECIAL.get(operation.op, Speller.op)(self, operation)

    def tensor(self, x: Variable | None) -> str:
        made = x and x.definition
        if made and made.op == "builtin.parameter":  # read where it is needed, so that no graph break carries it
            return f"layer.{self._weights[made.attributes['parameter_name']]}"
        if x is None:
            return "None"
        self.used.add(x)
        return x.name

    def numbers(self, x: Variable, is_list: bool = False) -> str:
        """A tensor that stands for an attribute. The translator knows the data of one that comes from sizes."""
        if (data := _constant(x)) is not None:
            return self.literal(data.ravel().tolist() if is_list else data.item())
        if x.definition and x.definition.op == "builtin.combine":
            return f"[{', '.join(map(self.numbers, x.definition.positional))}]"
        if is_list:
            return f"{self.call(exported.as_list, self.tensor(x))}"
        return f"{self.tensor(x)}.item()" if x.dtype.startswith("int") else self.tensor(x)

    def literal(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self.literal, value))}]"
        if type(value) is int:
            return repr(value)
        value = _CPU if isinstance(value, core.Place) else value
        key = (type(value), repr(value))
        return self._literals.get(key) or self._literals.setdefault(key, self.script.constant(value))

    def call(self, function: Callable[..., Any], *args: str) -> str:
        return self.script.call(self.script.constant(function, function.__name__), args, {})

    def op(self, operation: Operation, name: str = "", without: str = "", **given: str) -> str:
        """The eager op with the same arguments, but for those that are `given`, and those that it is `without`."""
        name = name or operation.op
        declared, function = prototype(name), getattr(paddle._C_ops, name, None)
        named = {*operation.operands, *operation.attributes, *given}.difference(without.split())
        if not (declared and function and named == {*declared.parameters}):
            raise UnreadableError(f"holds {operation.op}, which has no eager twin")
        if declared.results != len(operation.results):
            raise UnreadableError(f"holds {operation.op}, whose eager twin has other results")
        arguments = {key: given.get(key) or self._argument(operation, key, x) for key, x in declared.parameters.items()}
        if name in OPS and OPS[name].by_strides:  # a static program's tensors are all dense
            arguments["x"] = self.copy(arguments["x"])
        return self.call(function, *arguments.values())

    def copy(self, tensor: str) -> str:
        return self.call(paddle._C_ops.assign, tensor)

    def _argument(self, operation: Operation, name: str, kind: str) -> str:
        if name in operation.attributes:
            return self.literal(operation.attributes[name])
        x = operation.operands[name]
        return self.tensor(x) if x is None or "Tensor" in kind else self.numbers(x, "Scalar" not in kind)


def _constant(x: Variable) -> np.ndarray[Any, Any] | None:
    made = x.definition
    if x.is_written or not made or made.op not in CONSTANTS or x.dtype not in np.sctypeDict:
        return None
    return _data(made) if np.prod(made.attributes.get("shape", 1)) <= _MOST_FOLDED else None


def _data(constant: Operation) -> np.ndarray[Any, Any]:
    given, dtype = constant.attributes, constant.results[0].dtype
    with np.errstate(all="ignore"):
        data = np.array(given.get("values", given.get("value"))).astype(dtype)
    return np.resize(data, given.get("shape", data.shape))


def _array(s: Speller, operation: Operation) -> str:
    if operation.results[0].dtype not in np.sctypeDict:
        raise UnreadableError(f"holds a constant of the type {operation.results[0].dtype}")
    data = _data(operation)
    if data.dtype.kind == "i" and data.ndim < 2 and 0 < data.size <= _MOST_FOLDED and abs(data).max() < 1 << 24:
        return s.call(exported.from_sizes, *map(s.literal, (data.tolist(), operation.attributes["dtype"], _CPU)))
    return s.copy(s.script.constant(paddle.to_tensor(data, place=_CPU)))


def _arange(s: Speller, operation: Operation) -> str:
    bounds = map(s.numbers, operation.positional)
    dtype = s.literal(getattr(paddle, operation.results[0].dtype))
    return s.call(paddle.arange, *bounds, dtype)


def _position(s: Speller, operation: Operation) -> str:
    x, axis = operation.positional
    options = (s.literal(operation.attributes[name]) for name in ("keepdims", "dtype"))
    along = "None" if operation.attributes["flatten"] else s.numbers(axis)
    return s.call(getattr(paddle, operation.op), s.tensor(x), along, *options)


def _logsumexp(s: Speller, operation: Operation) -> str:
    given = operation.attributes
    axes = None if given["reduce_all"] else given["axis"]
    return s.call(paddle.logsumexp, _first(s, operation), s.literal(axes), s.literal(given["keepdim"]))


def _full_with_tensor(s: Speller, operation: Operation) -> str:
    value, _ = operation.positional
    if _constant(value) is None:
        return s.op(operation)
    return s.op(operation, "full", place=s.literal(_CPU))


def _interpolation(s: Speller, operation: Operation) -> str:
    """A size in tensors overrides every other argument that gives one."""
    if (size := operation.operands["size_tensor"] or operation.operands["out_size"]) is None:
        return s.op(operation)
    sizes, axes = s.numbers(size, is_list=True), {"linear": "w", "trilinear": "dhw"}.get(operation.op[:-7], "hw")
    stated = {f"out_{axis}": f"{sizes}[{at}]" for at, axis in enumerate(axes)}
    return s.op(operation, size_tensor="None", out_size="None", scale_tensor="None", scale="[]", **stated)


def _rnn(s: Speller, operation: Operation) -> str:
    state = operation.operands["dropout_state_in"]
    is_kept = state and state.definition and state.definition.op == "builtin.parameter"
    return s.op(operation) if is_kept else s.op(operation, dropout_state_in=s.call(exported.dropout_state))


def _first(s: Speller, operation: Operation) -> str:
    return s.tensor(operation.positional[0])


def _by(function: Callable[..., Any], *attributes: str) -> Callable[[Speller, Operation], str]:
    def spell(s: Speller, operation: Operation) -> str:
        literals = (s.literal(operation.attributes[name]) for name in attributes)
        return s.call(function, *map(s.tensor, operation.positional), *literals)

    return spell


# Where a static op has no eager twin, or one that the translator knows less about.
_SPECIAL: dict[str, Callable[[Speller, Operation], str]] = {
    "builtin.combine": lambda s, x: f"[{', '.join(map(s.tensor, x.positional))}]",
    "builtin.split": lambda s, x: _first(s, x) + "[0]" * (len(x.results) == 1),
    "builtin.slice": lambda s, x: f"{_first(s, x)}[{int(x.attributes['index'])}]",
    **dict.fromkeys(("assign_out", "memcpy"), _first),
    **dict.fromkeys(("full_int_array", "assign_value"), _array),
    **{f"{kind}_interp": _interpolation for kind in "linear bilinear trilinear nearest bicubic".split()},
    "full": lambda s, x: s.op(x, without="output"),
    "full_like": lambda s, x: s.op(x, place=s.literal(_CPU)),
    "full_with_tensor": _full_with_tensor,
    "arange": _arange,
    # Since Paddle 3.3 these take the arguments of the public function, and abort the process on others.
    **dict.fromkeys(("argmax", "argmin"), _position),
    "logsumexp": _logsumexp,
    "rnn": _rnn,
    "unique": lambda s, x: s.op(x, without="is_sorted" * x.attributes["is_sorted"]),
    "assert": lambda s, x: s.call(exported.check, _first(s, x)),
    "select_input": _by(exported.select),
    "create_array": lambda s, x: "[]",
    "array_write": _by(exported.with_item),
    "array_read": _by(exported.item),
    "array_length": _by(exported.length),
    "array_to_tensor": _by(exported.joined, "axis", "use_stack"),
}
