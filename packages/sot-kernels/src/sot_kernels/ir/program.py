"""Programs, with their printer, verifier and reference evaluator."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sot_kernels.ir.primitives import DTYPES, PRIMITIVES, Array, Conditions, require
from sot_kernels.ir.sizes import Dim, dims_in, map_dims, names_in, resolve
from sot_kernels.ir.values import ORIGIN, Value, inferred


class CheckError(ValueError):
    """A check of the program, or a condition on its sizes, is false. No parameter has been written."""


@dataclass(frozen=True, eq=False)
class Program:
    """A function of `params`. Each output is fresh memory, even if it equals a parameter or another output."""

    params: Sequence[Value]
    outputs: Sequence[Value]
    updates: Mapping[Value, Value] = field(default_factory=dict)  # what a parameter holds afterwards
    checks: Sequence[Value] = ()  # bool scalars that must be true
    nonnegative: Sequence[Dim] = ()  # conditions on sizes, besides those that the primitives imply

    @property
    def results(self) -> list[Value]:
        return [*self.checks, *self.updates.values(), *self.outputs]

    @cached_property
    def body(self) -> list[Value]:
        """What the results depend on, apart from parameters, in the order in which it was built."""
        seen = set(pending := self.results)
        while pending:
            for operand in pending.pop().operands:
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
        return sorted(seen.difference(self.params), key=operator.attrgetter("serial"))

    @cached_property
    def size_names(self) -> list[str]:
        sizes = dims_in((*self.nonnegative, *{value.attrs for value in (*self.params, *self.body)}))
        return sorted({name for size in sizes for name in names_in(size)})

    def __str__(self) -> str:
        names = {value: f"%{i}" for i, value in enumerate((*self.params, *self.body))}

        def declare(value: Value) -> str:
            return f"{names[value]}: {value.dtype}{list(value.shape)}"

        lines = [f"program({', '.join(map(declare, self.params))}):"]
        for value in self.body:
            attrs = np.frombuffer(value.attrs[-1], value.dtype) if value.op == "const" else value.attrs
            arguments = [*(names[operand] for operand in value.operands), *map(str, attrs)]
            lines.append(f"{declare(value)} = {value.op}({', '.join(arguments)})")
        lines += [f"check {size} >= 0" for size in self.nonnegative]
        lines += [f"check {names[check]}" for check in self.checks]
        lines += [f"{names[target]} <- {names[value]}" for target, value in self.updates.items()]
        lines.append(f"return {', '.join(names[output] for output in self.outputs)}".rstrip())
        return "\n    ".join(lines)


def with_operands(value: Value, operands: Sequence[Value]) -> Value:
    return Value(value.op, tuple(operands), value.attrs, value.type, origin=value.origin)


def rebuild(program: Program, rewrite: Callable[[Value, Sequence[Value]], Value]) -> Program:
    """Replace each value, in order, by `rewrite(value, its new operands)`."""
    new = {value: value for value in program.params}
    outer = ORIGIN.get()
    for value in program.body:
        ORIGIN.set(value.origin)
        new[value] = rewrite(value, [new[operand] for operand in value.operands])
    ORIGIN.set(outer)
    return replace(
        program,
        outputs=[new[output] for output in program.outputs],
        updates={target: new[value] for target, value in program.updates.items()},
        checks=[new[check] for check in program.checks],
    )


def verify(program: Program) -> list[Dim]:
    """Raise `IRError` if the program is malformed. Return the sizes that must not be negative when it runs."""
    conditions = Conditions(dict.fromkeys(program.nonnegative))
    require(all(value.op == "param" for value in program.params), "only param() makes a parameter")
    require(len(set(program.params)) == len(program.params), "a parameter is listed twice")
    require(all(value.op != "param" for value in program.body), "a parameter is used but not listed")
    kinds = {(x.op, x.attrs, x.type, tuple(y.type for y in x.operands)): x for x in (*program.params, *program.body)}
    for (op, attrs, _, operands), value in kinds.items():
        result, implied = inferred(op, attrs, *operands)
        conditions.nonnegative |= implied.nonnegative
        require(result.dtype == value.dtype, f"{value} should have the type {result}")
        conditions.agree(result.shape, value.shape)  # a substituted operand may spell a size in another way
        for size in value.shape:
            conditions.at_most(1, size)
    for target, value in program.updates.items():
        require(target in program.params and target.dtype == value.dtype, f"{target} cannot be updated with {value}")
        conditions.agree(target.shape, value.shape)
    require(all(check.type == ("bool", ()) for check in program.checks), "a check must be a bool scalar")
    return list(conditions.nonnegative)


def bind_sizes(program: Program, arrays: Sequence[Array], given: Mapping[str, int]) -> dict[str, int]:
    """Check arrays against the parameters, and learn from them the sizes that were not given."""
    if len(arrays) != len(program.params):
        raise TypeError(f"expected {len(program.params)} arrays, got {len(arrays)}")
    sizes = dict(given)
    for value, array in zip(program.params, arrays, strict=True):
        for size, actual in zip(value.shape, array.shape, strict=False):
            if str(size) in names_in(size):
                sizes.setdefault(str(size), actual)
    if missing := [name for name in program.size_names if name not in sizes]:
        raise TypeError(f"no shape gives the size {missing[0]}: pass it by keyword")
    for value, array in zip(program.params, arrays, strict=True):
        if array.dtype != DTYPES[value.dtype] or array.shape != _resolved(value.shape, sizes):
            raise TypeError(f"expected {value.dtype}{list(value.shape)}, got {array.dtype}{list(array.shape)}")
    return sizes


def evaluate(program: Program, /, *arrays: Array, **given: int) -> tuple[Array, ...]:
    """The meaning of a program, computed by NumPy one primitive at a time."""
    sizes = bind_sizes(program, arrays, given)
    if any(resolve(size, sizes) < 0 for size in verify(program)):
        raise CheckError(f"the program cannot run with the sizes {sizes}")
    known = {value: np.array(array) for value, array in zip(program.params, arrays, strict=True)}
    with np.errstate(all="ignore"):
        for value in program.body:
            result = PRIMITIVES[value.op].evaluate([known[x] for x in value.operands], *_resolved(value.attrs, sizes))
            known[value] = np.asarray(result).astype(value.dtype, copy=False)
    if not all(known[check] for check in program.checks):
        raise CheckError("a check of the program failed")
    for target, value in program.updates.items():
        arrays[program.params.index(target)][...] = known[value]
    return tuple(np.array(known[output], order="C") for output in program.outputs)


def _resolved(tree: Any, sizes: Mapping[str, int]) -> Any:
    return map_dims(lambda size: size.resolve(sizes), tree)
