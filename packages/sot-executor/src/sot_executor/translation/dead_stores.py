"""Tensors that the call stores and drops again. As outputs of the graph, they would all be in memory at once."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from sot_executor.base.cpython import Types
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.trace import fields, increments
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Origin, Statement, TensorRef
from sot_executor.capture.vm.sharing import has_other_threads
from sot_guards import Constant

_ORDERED_STORES = Types(dict.__setitem__, OrderedDict.__setitem__)
_STORES = _ORDERED_STORES | (list.__setitem__, fields.set_field)
_MAKERS = Types(opcodes.build_tuple, opcodes.build_list, opcodes.build_dict, object.__new__)
_BLIND = _MAKERS | (increments.add_to_item, increments.add_to_field)  # these read no tensor that has been stored
_CHANGES = Types(  # these see only the container itself, and not inside its items
    *(
        vars(cls)[name]
        for cls in (dict, OrderedDict, list, deque)
        for name in "__setitem__ __delitem__ append appendleft clear extend insert pop popleft".split()
        if name in vars(cls)
    )
)
_FEWEST_TRANSIENT = 4  # fewer are not worth a guard on the number of threads


def dead_stores(statements: Iterable[Statement]) -> set[Statement]:
    """Those that a later one overwrites, as in a loop over `self.x = f(self.x)`."""
    return {store for stores in _unread_stores(statements) for store in _overwritten(stores)}


def transient_tensors(t: Trace, statements: Sequence[Statement]) -> set[TensorRef]:
    """Those that only pass through containers, as through a history of the last few. A hit stores None instead."""
    stored = {origin for statement in statements for origin in statement.args if isinstance(origin, TensorRef)}
    dead = {ref for ref in stored if t.tensors_in_statements[ref]() is None and not ref.edits}
    if len(dead) < _FEWEST_TRANSIENT or not all(map(_ignores_tensors, statements)):
        return set()
    return set() if has_other_threads(t) else dead  # another thread could see the None


def _ignores_tensors(statement: Statement) -> bool:
    """Whether they are only items to it, and no part of a key."""
    function, args = statement.function, statement.args
    if function is opcodes.build_dict:
        return not any(map(_may_hold_tensors, args[::2]))
    if function in _CHANGES:
        return not (function.__name__.endswith("item__") and _may_hold_tensors(args[1]))
    return function in _BLIND or function in _STORES


def _unread_stores(statements: Iterable[Statement]) -> Iterator[list[Statement]]:
    """Runs of stores into one object, under constant keys, between which nothing looks at that object."""
    runs: defaultdict[Origin, list[Statement]] = defaultdict(list)
    for statement in statements:
        function, args = statement.function, statement.args
        if function in _STORES and isinstance(args[1], Constant) and type(args[1].value) in (int, str):
            runs[args[0]].append(statement)
        elif function not in _BLIND:
            yield from [runs.pop(origin, []) for origin in (args if function in _CHANGES else list(runs))]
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
