"""Guards: what is assumed about the values of sources.

Each class gives its spelling, its instruction for the C evaluator, and in `holds` its meaning in plain Python.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Self

from sot_guards._native import TensorProbe
from sot_guards.constants import label_of, same_value
from sot_guards.display import show, show_value
from sot_guards.held import Held
from sot_guards.sources import Source, raw_length, storage_of
from sot_guards.terms import Instruction, Term, term


class Guard(Term):
    """A condition on a call. If testing it raises an `Exception`, it fails."""

    __slots__ = ()

    def holds(self, *values: Any) -> bool:
        """Whether the condition is true of these values of the operands."""
        raise NotImplementedError

    def expected(self) -> str:
        """For the report of a failure: what was assumed."""
        raise NotImplementedError

    def found(self, *values: Any) -> str:
        """For the report of a failure: what there is instead."""
        return show(values[0])


@term
class IdentityGuard(Guard):
    """A guard that compares with one object, held weakly if it allows that."""

    source: Source
    held: Held

    def __init__(self, source: Source, obj: object) -> None:
        object.__setattr__(self, "source", source)
        object.__setattr__(self, "held", held := Held(obj))
        self._seal((source,), held.label)

    def expected(self) -> str:
        return str(self.held)


class Is(IdentityGuard):
    """The value is this object."""

    __slots__ = ()

    def spell(self, *operands: str) -> str:
        return f"{operands[0]} is {self.held}"

    def instruction(self) -> Instruction:
        return self.held.instruction("is")

    def holds(self, *values: Any) -> bool:
        return self.held.is_(values[0])


class IsNot(IdentityGuard):
    """The value is any object but this one."""

    __slots__ = ()

    def spell(self, *operands: str) -> str:
        return f"{operands[0]} is not {self.held}"

    def instruction(self) -> Instruction:
        return self.held.instruction("is_not")

    def holds(self, *values: Any) -> bool:
        return not self.held.is_(values[0])

    def expected(self) -> str:
        return f"anything but {self.held}"


class TypeIs(IdentityGuard):
    """The value's exact type is this class."""

    __slots__ = ()

    def __init__(self, source: Source, cls: type) -> None:
        IdentityGuard.__init__(self, source, cls)

    def spell(self, *operands: str) -> str:
        return f"type({operands[0]}) is {self.held}"

    def instruction(self) -> Instruction:
        return self.held.instruction("type_is")

    def holds(self, *values: Any) -> bool:
        return self.held.is_(type(values[0]))

    def found(self, *values: Any) -> str:
        return show(type(values[0]))


@term
class Equals(Guard):
    """The value has the exact type and the value of a constant, at every depth. NaN matches NaN; -0.0 is not 0.0."""

    source: Source
    constant: Any

    def __post_init__(self) -> None:
        self._seal((self.source,), label_of(self.constant))

    def spell(self, *operands: str) -> str:
        return f"{operands[0]} == {self.expected()}"

    def instruction(self) -> Instruction:
        return "equals", self.constant, 0

    def holds(self, *values: Any) -> bool:
        return same_value(values[0], self.constant)

    def expected(self) -> str:
        return show_value(self.constant)

    def found(self, *values: Any) -> str:
        (value,) = values
        return show_value(value) if type(value) is type(self.constant) else show(value)


@term
class Same(Guard):
    """Two sources give one object."""

    a: Source
    b: Source

    def __post_init__(self) -> None:
        self._seal((self.a, self.b))

    def spell(self, *operands: str) -> str:
        return " is ".join(operands)

    def instruction(self) -> Instruction:
        return "same", None, 0

    def holds(self, *values: Any) -> bool:
        return values[0] is values[1]

    def expected(self) -> str:
        return "one object"

    def found(self, *values: Any) -> str:
        return " and ".join(map(show, values))


@term
class Distinct(Guard):
    """Each of `group` is a different object from the rest of `group` and from all of `others`."""

    group: tuple[Source, ...]
    others: tuple[Source, ...] = ()

    def __post_init__(self) -> None:
        self._seal((*self.group, *self.others), len(self.group))

    def spell(self, *operands: str) -> str:
        group, others = operands[: len(self.group)], operands[len(self.group) :]
        return f"distinct({', '.join(group)}" + (f", others=[{', '.join(others)}])" if others else ")")

    def instruction(self) -> Instruction:
        return "distinct", None, len(self.group)

    def holds(self, *values: Any) -> bool:
        return self._alias(values) is None

    def expected(self) -> str:
        return "different objects"

    def found(self, *values: Any) -> str:
        return "that " + " is ".join(map(str, self._alias(values) or ()))

    def _alias(self, values: Sequence[object]) -> tuple[Source, Source] | None:
        group: dict[int, Source] = {}
        for index, (source, value) in enumerate(zip(self.operands, values, strict=True)):
            if id(value) in group:
                return group[id(value)], source
            if index < len(self.group):
                group[id(value)] = source
        return None


@term
class LengthIs(Guard):
    """A built-in container stores `n` items."""

    source: Source
    n: int

    def __post_init__(self) -> None:
        self._seal((self.source,), self.n)

    def spell(self, *operands: str) -> str:
        return f"len({operands[0]}) == {self.n}"

    def instruction(self) -> Instruction:
        return "length_is", None, self.n

    def holds(self, *values: Any) -> bool:
        return raw_length(values[0]) == self.n

    def expected(self) -> str:
        return str(self.n)

    def found(self, *values: Any) -> str:
        return str(raw_length(values[0]))


@term
class KeysAre(Guard):
    """A dict has these keys in this order, each compared as `Equals` does."""

    source: Source
    keys: tuple[Hashable, ...]

    def __post_init__(self) -> None:
        self._seal((self.source,), label_of(tuple(self.keys)))

    def spell(self, *operands: str) -> str:
        return f"tuple({operands[0]}) == {self.expected()}"

    def instruction(self) -> Instruction:
        return "keys_are", tuple(self.keys), 0

    def holds(self, *values: Any) -> bool:
        return same_value(_raw_keys(values[0]), tuple(self.keys))

    def expected(self) -> str:
        return show_value(self.keys)

    def found(self, *values: Any) -> str:
        return show_value(_raw_keys(values[0]))


def _raw_keys(mapping: object) -> tuple[object, ...]:
    return tuple(storage_of(mapping, OrderedDict, dict).__iter__(mapping))


@term
class TensorIs(Guard):
    """A tensor has this dtype, shape and device; None is any size. Guard its type first.

    Build it with `like`: only an example can tell what DLPack calls the dtype and the device.
    """

    source: Source
    probe: TensorProbe
    dtype: Any
    shape: tuple[int | None, ...]
    device: Any
    codes: tuple[int, ...] | None = None  # what the C API said of the example: () if it refused, None if not asked

    def __post_init__(self) -> None:
        kind = self.codes or (label_of(self.dtype), label_of(self.device), self.codes)
        self._seal((self.source,), (self.probe, kind, tuple(self.shape)))

    @classmethod
    def like(cls, source: Source, probe: TensorProbe, example: object, shape: Sequence[int | None]) -> Self:
        """Take the dtype and the device from `example`, which is not kept."""
        dtype, _, device = probe.describe(example)
        return cls(source, probe, dtype, tuple(shape), device, probe._codes(example))

    def spell(self, *operands: str) -> str:
        return f"{operands[0]}: {self.expected()}"

    def instruction(self) -> Instruction:
        if self.codes:
            return "tensor_is", (self.probe, *self.codes, *self.shape), 0
        return "satisfies", self.holds, 0

    def holds(self, *values: Any) -> bool:
        (tensor,) = values
        dtype, shape, device = self.probe.describe(tensor)
        return bool(
            dtype == self.dtype
            and device == self.device
            and len(shape) == len(self.shape)
            and all(wanted is None or wanted == size for wanted, size in zip(self.shape, shape, strict=True))
            # A sparse tensor may be described just as a dense one is, but the C API takes only one of them.
            and (self.codes is None or self.codes == self.probe._codes(tensor))
        )

    def expected(self) -> str:
        return _spell_tensor(self.dtype, self.shape, self.device)

    def found(self, *values: Any) -> str:
        text = _spell_tensor(*self.probe.describe(values[0]))
        if self.codes is not None and bool(self.codes) != bool(self.probe._codes(values[0])):
            return f"{text} with another kind of storage"
        return text


def _spell_tensor(dtype: object, shape: Sequence[int | None], device: object) -> str:
    return f"{dtype}[{', '.join('?' if size is None else str(size) for size in shape)}] on {device}"
