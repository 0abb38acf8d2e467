"""Copying a layer, with stored weights in the place of its parameters."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import nn
from paddle.base.framework import _dygraph_tracer

from sot_executor.base.errors import FrozenError
from sot_executor.freezing import policy
from sot_executor.freezing.duplication import duplicate
from sot_executor.freezing.frozen import Frozen, make_frozen
from sot_executor.freezing.locks import lock
from sot_executor.freezing.roles import Role, roles_in
from sot_executor.weights.heap import trim_heap_after
from sot_executor.weights.loans import FrozenParameter, Ledger, Weight
from sot_executor.weights.stored import Plain, values_of
from sot_executor.weights.table import Entry, WeightTable

_LEAST_SHARED = 1 << 16  # bytes of a buffer


def frozen_copy(layer: nn.Layer, precision: str) -> nn.Layer:
    if isinstance(layer, Frozen):
        raise FrozenError("this layer is frozen already: freeze the original again, or use copy.deepcopy")
    if type(layer).eval is not nn.Layer.eval or type(layer).train is not nn.Layer.train:
        layer = _evaluating(duplicate(layer, {}))  # its `eval` may change weights, as RepVGG's does
    ledger = Ledger()
    weights = {**_parameters(layer, precision, ledger), **_shared_buffers(layer, ledger)}
    blanks = {weight: weight.blank() for weight in weights.values()}
    copied = duplicate(layer, {key: blanks[weight] for key, weight in weights.items()})
    by_blank = {id(blank): weight for weight, blank in blanks.items()}
    for each in copied.sublayers(include_self=True):
        _take_weights(each, by_blank)
        lock(each)
    still_held = weakref.WeakValueDictionary(blanks)
    del blanks
    for weight, blank in still_held.items():  # by some object that cannot be made to ask for it each time
        weight.fill(blank)
    trim_heap_after(x for kind in ("_parameters", "_buffers") for *_, x in _owned(layer, kind))
    return make_frozen(copied)


def _evaluating(layer: nn.Layer) -> nn.Layer:
    problem = f"a {type(layer).__name__} cannot be frozen, since it cannot be switched to evaluation mode"
    tracer = _dygraph_tracer()  # type: ignore[no-untyped-call]
    mode = tracer._train_mode  # of the whole thread, which `Layer.eval` sets too
    try:
        layer.eval()
    except Exception as error:
        raise FrozenError(f"{problem}: its eval() raised {type(error).__name__}: {error}") from error
    finally:
        tracer._train_mode = mode
    if stuck := [name for name, each in layer.named_sublayers(include_self=True) if each.training]:
        raise FrozenError(f"{problem}: after eval(), {stuck[0] or 'it'} is still training")
    return layer


def _parameters(layer: nn.Layer, precision: str, ledger: Ledger) -> dict[int, Weight]:
    """By the ids of the originals. A weight that is tied to a table is stored as the table."""
    found: dict[int, tuple[str, Any]] = {}
    roles: dict[int, Role] = {}
    roles_by_owner = functools.cache(roles_in)
    for name, owner, key, tensor in _owned(layer, "_parameters"):
        found.setdefault(id(tensor), (name, tensor))
        if (role := roles_by_owner(owner).get(key)) and (role.is_table or id(tensor) not in roles):
            roles[id(tensor)] = role
    for name, tensor in found.values():
        if not _is_dense_on_cpu(tensor):
            raise FrozenError(f"{name} cannot be frozen: it is not a dense tensor with values on the CPU")
    parameters = [policy.Parameter(name, values_of(x), roles.get(id(x))) for name, x in found.values()]
    pairs = zip(found.values(), policy.store(parameters, precision), strict=True)
    return {id(x): Weight(stored, ledger, x.name, _attributes_of(x)) for (_, x), stored in pairs}


def _attributes_of(parameter: Any) -> dict[str, Any]:
    """The marks that a model has put on a parameter, beyond those that concern training."""
    marks = vars(parameter).items()
    return {name: x for name, x in marks if type(x) in (bool, int, float, str) and not hasattr(FrozenParameter, name)}


def _shared_buffers(layer: nn.Layer, ledger: Ledger) -> dict[int, Weight]:
    """Buffers stay ordinary tensors, but for tables that many layers have computed alike, such as rotary angles.

    Equal buffers that hold one value throughout are more likely to be state, such as a cache, that will be written.
    """
    groups: dict[Any, dict[int, tuple[str, NDArray[Any]]]] = {}
    persistent = set()
    for name, owner, key, tensor in _owned(layer, "_buffers"):
        if key not in owner._non_persistable_buffer_names_set:
            persistent.add(id(tensor))
        elif _is_dense_on_cpu(tensor) and (values := values_of(tensor)).nbytes >= _LEAST_SHARED:
            sample = values.ravel()[:: values.size // 61].tobytes()
            groups.setdefault((values.dtype, values.shape, sample), {})[id(tensor)] = name, values
    weights: dict[int, Weight] = {}
    for group in groups.values():
        (name, first), *others = group.values()
        if others and (first != first.flat[0]).any() and all(np.array_equal(first, values) for _, values in others):
            weight = Weight(Plain(name, first, ""), ledger, name, {})
            weights |= dict.fromkeys(group.keys() - persistent, weight)
    return weights


def _owned(layer: nn.Layer, kind: str) -> Iterator[tuple[str, nn.Layer, str, Any]]:
    """Each tensor of a kind, with its full name, its layer and its name there. A part that is frozen has none."""
    for prefix, owner in layer.named_sublayers(include_self=True):
        if not isinstance(tensors := vars(owner)[kind], WeightTable):
            yield from ((f"{prefix}.{key}".lstrip("."), owner, key, x) for key, x in tensors.items() if x is not None)


def _is_dense_on_cpu(tensor: Any) -> bool:
    return bool(tensor.is_dense() and (tensor._is_initialized() or 0 in tensor.shape) and tensor.place.is_cpu_place())


def _take_weights(layer: nn.Layer, weights: dict[int, Weight]) -> None:
    def entry(held: Any) -> Entry:
        return type(held)(map(entry, held)) if type(held) in (list, tuple) else weights.get(id(held))

    def is_weights(held: Any) -> bool:
        return bool(held) and all(map(is_weights, held)) if type(held) in (list, tuple) else id(held) in weights

    attributes = vars(layer)
    if isinstance(attributes["_parameters"], WeightTable):
        return
    listed = {name: entry(tensor) for name, tensor in attributes["_parameters"].items()}
    unlisted = {name: entry(attributes.pop(name)) for name, held in list(attributes.items()) if is_weights(held)}
    if listed or unlisted:
        attributes["_parameters"] = WeightTable(listed, unlisted)
