"""The values and the nodes that graphs are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from sot_executor.base.locations import Location
from sot_executor.graph.sizes import Poly, Size, Symbol

# A tensor's axes, the innermost first. Each says whether its stride is free, or follows from the axis before it.
Layout: TypeAlias = tuple[tuple[int, bool], ...]


@dataclass(eq=False, slots=True)
class Var:
    """One tensor object. An op that returns an argument has that argument's `Var` as its result."""

    name: str
    dtype: str  # as in "float32"
    shape: tuple[Size, ...]
    stop_gradient: bool = True
    device: str = "cpu"
    layout: Layout = ()  # a hint: how it lay when it was traced, unless it was dense

    def __str__(self) -> str:
        return self.name


@dataclass(eq=False, slots=True)
class Opaque:
    """An input that is neither a tensor nor a number, such as a NumPy array."""

    name: str
    kind: str
    shape: tuple[Size, ...] = ()
    dtype: str = ""  # of an array

    def __str__(self) -> str:
        return self.name


Input: TypeAlias = Var | Symbol | Opaque
_NAMING = frozenset({Var, Symbol, Opaque, Poly})


@dataclass(eq=False, slots=True)
class Node:
    """The call `target(*args, **kwargs)`.

    `op` is the name in `paddle._C_ops`, or `Tensor.name` for a C method. Arguments nest lists,
    tuples and slices around constants, `Var`, `Opaque`, `Poly` (ints) and `Symbol` (floats).
    `arguments` says the same as `args` and `kwargs`, by the names in the op's signature, and with defaults filled in.
    """

    op: str
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    result: Any = None  # a Var, None, or nested lists and tuples of those; or a size that is computed from data
    writes: tuple[Var, ...] = ()  # arguments whose storage the call may change
    renames: Mapping[Var, Var] = field(default_factory=dict)  # same object, new metadata
    fallible: bool = False  # may raise on some data, so it runs even if its result is unused
    random: bool = False  # draws from Paddle's generator
    stateful: bool = False  # changes a mode, such as whether gradients are recorded
    by_strides: bool = False  # its result depends on how an operand is laid out, so only `target` can give it
    defines: Mapping[Symbol, tuple[int, int]] = field(default_factory=dict)  # sizes from data: which result, and axis
    location: Location | None = None  # the user's line
    arguments: Mapping[str, Any] = field(default_factory=dict)  # its tensors come in the order of `operands`

    def operands(self) -> list[Input]:
        names = (leaf for leaf in leaves((*self.args, *self.kwargs.values())) if type(leaf) in _NAMING)
        return [name for leaf in names for name in (leaf.symbols() if type(leaf) is Poly else (leaf,))]

    def results(self) -> Iterator[Var]:
        yield from tensors_in(self.result)
        yield from self.renames.values()

    def with_leaves(self, function: Callable[[Any], Any]) -> Node:
        """A copy, with `function` applied to each leaf of its arguments and results."""
        return Node(
            self.op,
            self.target,
            map_leaves(function, self.args),
            {name: map_leaves(function, arg) for name, arg in self.kwargs.items()},
            map_leaves(function, self.result),
            map_leaves(function, self.writes),
            {function(old): function(new) for old, new in self.renames.items()},
            self.fallible,
            self.random,
            self.stateful,
            self.by_strides,
            self.defines,
            self.location,
            {name: map_leaves(function, arg) for name, arg in self.arguments.items()},
        )

    def sizes_from_data(self) -> list[Symbol]:
        """Those in its arguments and in its tensors' shapes. Any node that has one is `fallible`."""
        if not self.fallible:
            return []
        names = [*self.operands(), *self.results(), *self.defines]
        names += [x for var in names if isinstance(var, Var) for size in var.shape for x in inputs_of(size)]
        names += [x for leaf in leaves([*self.arguments.values()]) for x in inputs_of(leaf)]
        return [name for name in dict.fromkeys(names) if isinstance(name, Symbol) and name.from_data]


def leaves(tree: Any) -> list[Any]:
    found, pending = [], [tree]
    while pending:
        if (kind := type(item := pending.pop())) is list or kind is tuple:
            pending += item[::-1]
        elif kind is slice:
            pending += item.step, item.stop, item.start
        else:
            found.append(item)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if (kind := type(tree)) is list or kind is tuple:
        return kind([map_leaves(function, item) for item in tree])
    if kind is slice:
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def tensors_in(tree: Any) -> list[Var]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Var)]


def inputs_of(leaf: Any) -> Iterator[Input]:
    """The names that a leaf of an argument refers to."""
    if isinstance(leaf, Poly):
        yield from leaf.symbols()
    elif isinstance(leaf, (Var, Symbol, Opaque)):
        yield leaf
