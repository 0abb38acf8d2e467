"""Sources: where a value comes from, as a path from the call.

Each class gives its spelling, its instruction for the C evaluator, and in `read` its meaning in plain Python.
"""

from __future__ import annotations

import operator
import sys
from collections import deque
from collections.abc import Callable, Hashable
from types import BuiltinMethodType, CellType, MethodType
from typing import Any, ClassVar, NamedTuple

from sot_guards._native import MISSING, TensorProbe, instance_dict
from sot_guards.constants import label_of
from sot_guards.display import show
from sot_guards.held import Held
from sot_guards.terms import Instruction, Term, term

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.matmul: "@",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.lshift: "<<",
    operator.rshift: ">>",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ne: "!=",
    operator.ge: ">=",
    operator.gt: ">",
    operator.is_: "is",
    operator.is_not: "is not",
}
# By the function's id and the number of arguments.
_OPERATOR_FORMATS = {(id(function), 2): f"({{}} {symbol} {{}})" for function, symbol in _INFIX.items()} | {
    (id(operator.neg), 1): "(-{})",
    (id(operator.pos), 1): "(+{})",
    (id(operator.invert), 1): "(~{})",
    (id(operator.not_), 1): "(not {})",
    (id(operator.getitem), 2): "{}[{}]",
    (id(operator.contains), 2): "({1} in {0})",
}


class Invocation(NamedTuple):
    """The call that sources start from."""

    target: object
    args: tuple[object, ...]


class Source(Term):
    """An expression that gives a value for a call. If it raises, the guard that needed the value fails."""

    __slots__ = ()

    def read(self, call: Invocation, /, *values: Any) -> object:
        """The value of this source, given those of its operands."""
        raise NotImplementedError


def storage_of(value: object, *candidates: type) -> Any:
    """The built-in class that `value` really is an instance of, whatever its `__class__` claims."""
    for candidate in candidates:
        if issubclass(type(value), candidate):
            return candidate
    wanted = " or ".join(candidate.__name__ for candidate in candidates)
    raise TypeError(f"expected {wanted}, not {type(value).__name__}")


def raw_length(value: object) -> int:
    length: int = storage_of(value, list, tuple, dict, set, frozenset, deque, str).__len__(value)
    return length


@term
class Callee(Source):
    """The target being called."""

    def __post_init__(self) -> None:
        self._seal(())

    def spell(self, *operands: str) -> str:
        return "callee"

    def instruction(self) -> Instruction:
        return "callee", None, 0

    def read(self, call: Invocation, /, *values: Any) -> object:
        return call.target


@term
class Argument(Source):
    """An argument, counting positional ones and then keyword values. `name` is only for printing."""

    index: int
    name: str = ""

    def __post_init__(self) -> None:
        if self.index < 0:
            raise ValueError(f"an argument's index cannot be negative, but it is {self.index}")
        self._seal((), self.index)

    def spell(self, *operands: str) -> str:
        return self.name or f"args[{self.index}]"

    def instruction(self) -> Instruction:
        return "argument", None, self.index

    def read(self, call: Invocation, /, *values: Any) -> object:
        return call.args[self.index]


@term
class Constant(Source):
    """A value, held strongly."""

    value: Any

    def __post_init__(self) -> None:
        self._seal((), label_of(self.value))

    def spell(self, *operands: str) -> str:
        return show(self.value)

    def instruction(self) -> Instruction:
        return "held", self.value, 0

    def read(self, call: Invocation, /, *values: Any) -> object:
        return self.value


@term
class Weak(Source):
    """An object, held weakly if it allows that."""

    held: Held

    def __init__(self, obj: object) -> None:
        object.__setattr__(self, "held", Held(obj))
        self._seal((), self.held.label)

    def spell(self, *operands: str) -> str:
        return str(self.held)

    def instruction(self) -> Instruction:
        return self.held.instruction("held")

    def read(self, call: Invocation, /, *values: Any) -> object:
        return self.held.get()


@term
class Item(Source):
    """What a list, tuple, deque or dict stores under a constant key, or MISSING. `__getitem__` is not called."""

    base: Source
    key: Hashable

    def __post_init__(self) -> None:
        self._seal((self.base,), label_of(self.key))

    def spell(self, *operands: str) -> str:
        return f"{operands[0]}[{show(self.key)}]"

    def instruction(self) -> Instruction:
        return "item", self.key, 0

    def read(self, call: Invocation, /, *values: Any) -> object:
        (container,) = values
        storage = storage_of(container, dict, list, tuple, deque)
        if storage is dict:
            return dict.get(container, self.key, MISSING)
        index = storage_of(self.key, int).__index__(self.key)
        length = raw_length(container)
        # Given a negative index, a deque would ask its subclass for the length.
        return storage.__getitem__(container, index % length) if -length <= index < length else MISSING


@term
class Lookup(Source):
    """What a dict stores under the key that another source gives, or MISSING."""

    base: Source
    key: Source

    def __post_init__(self) -> None:
        self._seal((self.base, self.key))

    def spell(self, *operands: str) -> str:
        return "{}[{}]".format(*operands)

    def instruction(self) -> Instruction:
        return "lookup", None, 0

    def read(self, call: Invocation, /, *values: Any) -> object:
        container, key = values
        return dict.get(container, key, MISSING)


@term
class Named(Source):
    """A source that finds a name in another."""

    operation: ClassVar[str]
    base: Source
    name: str

    def __post_init__(self) -> None:
        self._seal((self.base,), self.name)

    def spell(self, *operands: str) -> str:
        return f"{operands[0]}.{self.name}"

    def instruction(self) -> Instruction:
        return self.operation, sys.intern(self.name), 0  # the type attribute cache compares by identity


class Attr(Named):
    """An attribute as `object.__getattribute__` finds it, or MISSING."""

    __slots__ = ()
    operation = "attr"

    def read(self, call: Invocation, /, *values: Any) -> object:
        try:
            return object.__getattribute__(values[0], self.name)
        except AttributeError:
            return MISSING


class ClassAttr(Named):
    """What the first class in a class's MRO to have a name stores under it, or MISSING. No descriptor is called."""

    __slots__ = ()
    operation = "class_attr"

    def read(self, call: Invocation, /, *values: Any) -> object:
        # Through type's own descriptors, which a metaclass cannot override.
        for cls in vars(type)["__mro__"].__get__(values[0]):
            namespace = vars(type)["__dict__"].__get__(cls)
            if self.name in namespace:
                return namespace[self.name]
        return MISSING


@term
class Projection(Source):
    """A source that depends on one other and nothing else."""

    operation: ClassVar[str]
    template: ClassVar[str]
    base: Source

    def __post_init__(self) -> None:
        self._seal((self.base,))

    def spell(self, *operands: str) -> str:
        return self.template.format(*operands)

    def instruction(self) -> Instruction:
        return self.operation, None, 0


class TypeOf(Projection):
    """An object's real class."""

    __slots__ = ()
    operation, template = "type", "type({})"

    def read(self, call: Invocation, /, *values: Any) -> object:
        return type(values[0])


class InstanceDict(Projection):
    """The real `__dict__` of an instance, module or function, but not of a class."""

    __slots__ = ()
    operation, template = "instance_dict", "{}.__dict__"

    def read(self, call: Invocation, /, *values: Any) -> object:
        return instance_dict(values[0])


class CellContents(Projection):
    """What a closure's cell holds, or MISSING."""

    __slots__ = ()
    operation, template = "cell", "{}.cell_contents"

    def read(self, call: Invocation, /, *values: Any) -> object:
        storage_of(values[0], CellType)
        try:
            return values[0].cell_contents
        except ValueError:
            return MISSING


class Length(Projection):
    """How much a list, tuple, dict, set, frozenset, deque or str stores. `__len__` is not called."""

    __slots__ = ()
    operation, template = "length", "len({})"

    def read(self, call: Invocation, /, *values: Any) -> object:
        return raw_length(values[0])


@term
class Dimension(Source):
    """One size of a tensor. A `TensorIs` guard on `base` must come first."""

    base: Source
    axis: int
    probe: TensorProbe

    def __post_init__(self) -> None:
        self._seal((self.base,), (self.axis, self.probe))

    def spell(self, *operands: str) -> str:
        return f"{operands[0]}.shape[{self.axis}]"

    def instruction(self) -> Instruction:
        return "dimension", self.probe, self.axis

    def read(self, call: Invocation, /, *values: Any) -> object:
        _, shape, _ = self.probe.describe(values[0])
        return operator.index(shape[self.axis])


@term
class Call(Source):
    """The result of a function without effects. The function is held strongly."""

    function: Callable[..., object]
    args: tuple[Source, ...] = ()

    def __post_init__(self) -> None:
        self._seal(tuple(self.args), _function_label(self.function))

    def spell(self, *operands: str) -> str:
        if template := _OPERATOR_FORMATS.get((id(self.function), len(operands))):
            return template.format(*operands)
        return f"{show(self.function)}({', '.join(operands)})"

    def instruction(self) -> Instruction:
        return "call", self.function, 0

    def read(self, call: Invocation, /, *values: Any) -> object:
        return self.function(*values)


def _function_label(function: Any) -> Hashable:
    """Each `obj.method` is a new object, so a method is known by what it binds."""
    if type(function) is MethodType:
        return id(function.__func__), id(function.__self__)
    # Built-in methods compare by identity of the same two things.
    return function if type(function) is BuiltinMethodType else id(function)
