"""How many bits each parameter keeps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sot_executor.backends.choices import native_backend
from sot_executor.base.errors import FrozenError
from sot_executor.freezing.roles import Role
from sot_executor.weights.stored import Plain, Stored

PRECISIONS = {"float32": 32, "bfloat16": 16, "int8": 8.2, "int4": 4.7}  # bits for each weight, with the scales

_LEAST_DEPTH, _LEAST_COLUMNS = 48, 16  # packing pads a smaller matrix by more than it saves
_INT4_BUDGET = 6.7  # bits for each weight of the whole model
# A column's largest weight over its median one: about 5 if they are normal. From here, integer codes that reach the
# largest would move an ordinary weight by a tenth or more.
_WIDEST_RANGE = {"int8": 64, "int4": 128}
_SAMPLED_COLUMNS = 8
# Each later convolution magnifies an error. The first ones hold few of the weights, and would cause most of the harm.
_EARLY_SHARE, _MOST_CONVOLUTIONS_AFTER = 1 / 16, 48


class Parameter(NamedTuple):
    name: str
    values: NDArray[Any]
    role: Role | None


class Choice(NamedTuple):
    precision: str | None  # None: it is kept as it is, and not packed
    reason: str = ""  # why that has more bits than were asked for


def store(parameters: Sequence[Parameter], precision: str) -> list[Stored]:
    """Copies of the parameters, with the bits of `precision` where that pays."""
    choices = [_choose(parameter, precision) for parameter in parameters]
    _spare_early_filters(parameters, choices)
    if precision == "int4":
        _favour_tables(parameters, choices)
    return [
        _stored(x, kept, reason * (precision != "float32"))
        for x, (kept, reason) in zip(parameters, choices, strict=True)
    ]


def _choose(parameter: Parameter, precision: str) -> Choice:
    _, values, role = parameter
    if values.dtype != np.float32:
        return Choice(None, "only float32 weights are rounded")
    if role is None:
        return Choice(None, "it is not the matrix of a product")
    if (role.is_table or role.is_filter) and precision == "float32":
        return Choice(None)  # rows are read fastest as they are, and each convolution packs for its own method
    ordered = values.transpose(role.order)
    if ordered.shape[-2] < _LEAST_DEPTH or ordered.shape[-1] < _LEAST_COLUMNS:
        return Choice(None, "it is too small to gain")
    if not native_backend():
        return Choice(None, "sot-kernels is not installed")
    kept = "int8" if role.is_filter and precision == "int4" else precision
    if kept in _WIDEST_RANGE and _range_of(ordered) > _WIDEST_RANGE[kept]:
        return Choice("bfloat16", "a few of its inputs have weights far larger than the rest")
    return Choice(kept, "a convolution runs no faster with fewer" * (kept != precision))


def _range_of(ordered: NDArray[Any]) -> float:
    """In a typical column. Zeros are rounded exactly, so they do not count."""
    sample = ordered[..., :: max(1, ordered.shape[-1] // _SAMPLED_COLUMNS)]
    sizes = np.sort(np.abs(sample.reshape(-1, sample.shape[-1]).T))
    middle = np.minimum((sizes.shape[1] + (sizes == 0).sum(1)) // 2, sizes.shape[1] - 1)
    with np.errstate(all="ignore"):
        ranges = sizes[:, -1] / sizes[np.arange(len(sizes)), middle]
    return float(np.sort(np.where(np.isfinite(ranges), ranges, 0))[len(ranges) // 2])


def _spare_early_filters(parameters: Sequence[Parameter], choices: list[Choice]) -> None:
    """Layers are taken to run in the order in which they were added."""
    filters = [(at, x.values.size) for at, x in enumerate(parameters) if x.role and x.role.is_filter]
    spare = _EARLY_SHARE * sum(size for _, size in filters)
    for after, (at, size) in zip(reversed(range(len(filters))), filters, strict=True):
        spare -= size
        if choices[at].precision and (spare >= 0 or after > _MOST_CONVOLUTIONS_AFTER):
            choices[at] = Choice(None, "the convolutions after it would magnify its errors")


def _favour_tables(parameters: Sequence[Parameter], choices: list[Choice]) -> None:
    """Four bits make no lookup faster, so tables keep eight while the model stays small."""
    sizes = [parameter.values.size for parameter in parameters]
    spare = sum((_INT4_BUDGET - PRECISIONS[kept or "float32"]) * n for (kept, _), n in zip(choices, sizes, strict=True))
    for at in sorted(range(len(sizes)), key=sizes.__getitem__):
        role, cost = parameters[at].role, (PRECISIONS["int8"] - PRECISIONS["int4"]) * sizes[at]
        if role and role.is_table and choices[at].precision == "int4" and cost <= spare:
            choices[at] = Choice("int8", "rows are looked up no faster with fewer")
            spare -= cost


def _stored(parameter: Parameter, precision: str | None, note: str) -> Stored:
    name, values, role = parameter
    problem = f"{name} cannot be frozen: its values are not all finite"
    if precision is None or role is None:
        is_bfloat16 = values.dtype == np.uint16
        if (values & 0x7F80 == 0x7F80).any() if is_bfloat16 else not np.isfinite(values).all():
            raise FrozenError(problem)
        return Plain(name, values, note)
    from sot_executor.weights.packed import Packed

    try:
        return Packed.of(name, values, role.order, precision, note)
    except ValueError:
        raise FrozenError(problem) from None
