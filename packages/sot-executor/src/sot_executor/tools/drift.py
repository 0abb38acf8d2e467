"""How far a program's outputs would move if its layers were frozen."""

from __future__ import annotations

import copy
import functools
import math
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn

import sot_hook
from sot_executor.api import stats, untranslated
from sot_executor.capture.polyfills.translated import call_layer, tensors_in
from sot_executor.freezing import freeze
from sot_executor.weights.stored import values_of
from sot_executor.weights.table import WeightTable

_SHOWN = 4  # outputs of a layer
_MOST_WARM_UPS = 3
_SAMPLES = 16


@dataclass
class Movement:
    """Of one output, over all calls. A row is a run along the last axis, such as one token's scores."""

    error: float = 0.0  # the largest in any call, relative to the output's norm
    cosine: float = 1.0  # the least of any row
    rows: int = 0
    same_largest: int = 0  # rows whose largest element has not changed places
    elements: int = 0  # of integers and bools
    equal: int = 0
    other_shapes: int = 0  # calls

    def add(self, expected: NDArray[Any], found: NDArray[Any]) -> None:
        if expected.shape != found.shape:
            self.other_shapes += 1
        elif expected.dtype.kind != "f":
            self.elements += expected.size
            self.equal += int((expected == found).sum())
        elif expected.size:
            self._add_floats(*(x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in (expected, found)))

    def _add_floats(self, expected: NDArray[Any], found: NDArray[Any]) -> None:
        masked = ~np.isfinite(expected) & np.isclose(expected, found, equal_nan=True)
        want, got = (np.where(masked, 0, x).astype("float64") for x in (expected, found))
        with np.errstate(all="ignore"):
            distance = np.linalg.norm(got - want)
            self.error = max(
                self.error, float(np.nan_to_num(distance and distance / np.linalg.norm(want), nan=math.inf))
            )
            cosines = (want * got).sum(1) / np.linalg.norm(want, axis=1) / np.linalg.norm(got, axis=1)
        if want.shape[1] > 1:
            self.cosine = min(self.cosine, float(np.where((want == got).all(1), 1, np.nan_to_num(cosines)).min()))
            self.rows += len(want)
            self.same_largest += int((expected.argmax(1) == found.argmax(1)).sum())

    @property
    def severity(self) -> tuple[float, ...]:
        return self.other_shapes, self.elements - self.equal, self.error

    def __str__(self) -> str:
        parts = {
            f"another shape in {self.other_shapes} calls": self.other_shapes,
            f"{self.equal:,} of {self.elements:,} elements equal": self.elements,
            f"moved by at most {100 * self.error:.2g}%": not self.elements,
            f"least cosine {self.cosine:.5f}": self.rows,
            f"same argmax in {self.same_largest:,} of {self.rows:,} rows": self.rows,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


@dataclass
class Comparison:
    """Of the layers of one class."""

    calls: int = 0
    outputs: dict[int, Movement] = field(default_factory=dict)
    problem: str = ""

    def lines(self) -> list[str]:
        ordered = [*self.outputs.items()]
        lines = [f"output {position}: {movement}" for position, movement in ordered[:_SHOWN]]
        if rest := ordered[_SHOWN:]:
            position, worst = max(rest, key=lambda pair: pair[1].severity)
            lines.append(f"the worst of {len(rest)} more, output {position}: {worst}")
        return [*lines, f"not compared: {self.problem}"] if self.problem else lines


class Drift:
    """Each outermost call of a layer in evaluation mode is made on a frozen copy too, unseen by the program."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self.comparisons: dict[str, Comparison] = {}
        self._copies: dict[int, tuple[list[bytes], Any]] = {}  # by the layer's id, for as long as it lives
        self._lock = threading.RLock()

    def watching(self) -> AbstractContextManager[object]:
        """In this thread."""
        return sot_hook.intercept(self._choose)

    @property
    def has_failed(self) -> bool:
        return any(each.problem for each in self.comparisons.values())

    def __str__(self) -> str:
        lines = []
        for name, each in self.comparisons.items():
            lines.append(f"{name} frozen at {self.precision}, in {each.calls} call{'s' * (each.calls != 1)}:")
            lines += [f"  {line}" for line in each.lines()]
        return "\n".join(lines) or "no layer with weights to freeze was called in evaluation mode: call eval() first"

    def _choose(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[..., Any] | None:
        if function is not nn.Layer.__call__ and function is not call_layer:
            return None
        holders = [each._parameters for each in args[0].sublayers(include_self=True)]
        is_live = any(holder and not isinstance(holder, WeightTable) for holder in holders)
        return functools.partial(self._call, function) if is_live and not args[0].training else function

    def _call(self, function: Callable[..., Any], layer: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            comparison = self.comparisons.setdefault(type(layer).__name__, Comparison())
            try:
                found = self._frozen_outputs(untranslated(layer), args, kwargs)
            except Exception as error:
                found, problem = None, f"{type(error).__name__}: {error}"
        result = function(layer, *args, **kwargs)  # if it raises too, the fault is the program's
        with self._lock:
            comparison.calls += 1
            if found is None:
                comparison.problem = comparison.problem or problem
            for position, pair in enumerate(zip(_arrays(result), found or (), strict=False)):
                comparison.outputs.setdefault(position, Movement()).add(*pair)
        return result

    def _frozen_outputs(self, layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[NDArray[Any]]:
        """From compiled code: a call that is being translated does not round its activations."""
        frozen, random_state = self._copy_of(layer), paddle.get_rng_state()
        pairs = zip(layer.sublayers(include_self=True), frozen.sublayers(include_self=True), strict=False)
        buffers = [(old._buffers, new._buffers) for old, new in pairs if new._buffers]
        for _ in range(_MOST_WARM_UPS):
            for old, new in buffers:
                new.update(copy.deepcopy({name: old[name] for name in new if name in old}))
            translations, (own_args, own_kwargs) = stats().translations, copy.deepcopy((args, kwargs))
            try:
                outputs = _arrays(frozen(*own_args, **own_kwargs))
            finally:
                paddle.set_rng_state(random_state)
            if stats().translations == translations:
                break
        return outputs

    def _copy_of(self, layer: nn.Layer) -> Any:
        """It is made again if a few elements of each weight show that the program has trained or loaded since."""
        flat = (values_of(weight).ravel() for weight in layer.parameters())
        samples = [values[:: values.size // _SAMPLES + 1].tobytes() for values in flat]
        if id(layer) not in self._copies:
            weakref.finalize(layer, self._copies.pop, id(layer), None)
        elif self._copies[id(layer)][0] == samples:
            return self._copies[id(layer)][1]
        self._copies[id(layer)] = samples, freeze(layer, precision=self.precision)
        return self._copies[id(layer)][1]


def _arrays(result: Any) -> list[NDArray[Any]]:
    tensors = [x for x in tensors_in(result) if isinstance(x, paddle.Tensor) and x.is_dense() and x._is_initialized()]
    return [(x.astype("float32") if x.dtype == paddle.bfloat16 else x).numpy() for x in tensors]
