"""Stores that a later one overwrites. A hit skips them, or `self.x = f(self.x)` in a loop would keep every `x`."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from types import MethodDescriptorType, WrapperDescriptorType

from sot_executor.base.cpython import Types
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.trace import fields, increments
from sot_executor.capture.trace.value import Origin, Statement, TensorRef
from sot_guards import Constant

_ORDERED_STORES = Types(dict.__setitem__, OrderedDict.__setitem__)
_STORES = _ORDERED_STORES | (list.__setitem__, fields.set_field)
_MAKERS = Types(opcodes.build_tuple, opcodes.build_list, opcodes.build_dict, object.__new__)
_BLIND = _MAKERS | (increments.add_to_item, increments.add_to_field)  # these read no tensor that has been stored
_C_METHODS = Types(MethodDescriptorType, WrapperDescriptorType)
_CONTAINERS = Types(dict, OrderedDict, list, deque, set)  # the methods that a hit repeats do not look inside the items


def dead_stores(statements: Iterable[Statement]) -> set[Statement]:
    return {store for stores in _unread_stores(statements) for store in _overwritten(stores)}


def _unread_stores(statements: Iterable[Statement]) -> Iterator[list[Statement]]:
    """Runs of stores into one object, under constant keys, between which nothing looks at that object."""
    runs: defaultdict[Origin, list[Statement]] = defaultdict(list)
    for statement in statements:
        function, args = statement.function, statement.args
        if function in _STORES and isinstance(args[1], Constant) and type(args[1].value) in (int, str):
            runs[args[0]].append(statement)
        elif function not in _BLIND:
            is_shallow = type(function) in _C_METHODS and function.__objclass__ in _CONTAINERS  # type: ignore[attr-defined]
            yield from [runs.pop(origin, []) for origin in (args if is_shallow else list(runs))]
    yield from runs.values()


def _overwritten(stores: list[Statement]) -> set[Statement]:
    last = {store.args[1]: store for store in stores}
    dead = {store for store in stores if store is not last[store.args[1]] and _may_hold_tensors(store.args[2])}
    kept_order = dict.fromkeys(store.args[1] for store in stores if store not in dead)
    if any(store.function in _ORDERED_STORES for store in dead) and list(kept_order) != list(last):
        dead -= {*{store.args[1]: store for store in reversed(stores)}.values()}  # the first stores order the keys
    return dead


def _may_hold_tensors(origin: Origin) -> bool:
    return isinstance(origin, TensorRef) or (isinstance(origin, Statement) and origin.function in _MAKERS)
