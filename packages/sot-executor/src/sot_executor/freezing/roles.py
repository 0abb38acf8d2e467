"""What a layer is expected to do with its parameters. Any other use gives the same answers, only more slowly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from paddle import nn


class Role(NamedTuple):
    order: tuple[int, ...]  # of the weight's axes: those that a product sums over, and then the one that it does not
    is_table: bool = False  # whose rows are looked up
    is_filter: bool = False  # of a convolution


PRODUCT, TRANSPOSED, TABLE = Role((0, 1)), Role((1, 0)), Role((1, 0), is_table=True)

_VOCABULARY = 8  # an axis that is more times the other than this is more likely to be the result's
_BY_OP = {"pd_op.matmul": PRODUCT, "pd_op.linear_v2": PRODUCT, "pd_op.embedding": TABLE}


def roles_in(layer: Any) -> dict[str, Role]:
    """For the layer's own parameters, by name."""
    if "_program_holder_dict" in vars(layer):
        return dict(sorted(_in_programs(layer), key=lambda pair: pair[1].is_table))
    if isinstance(layer, (nn.Conv1D, nn.Conv2D, nn.Conv3D)) and (weight := layer._parameters.get("weight")) is not None:
        return {"weight": role} if (role := _of_filters(weight.shape, layer._groups)) else {}
    shapes = {name: x.shape for name, x in layer._parameters.items() if x is not None and "weight" in name}
    return {name: _by_convention(layer, name, *shape) for name, shape in shapes.items() if len(shape) == 2}


def _of_filters(shape: Sequence[int], groups: int) -> Role | None:
    """With channels last, a patch has its taps and then its channels."""
    return Role((*range(2, len(shape)), 1, 0), is_filter=True) if groups == 1 else None


def _by_convention(layer: nn.Layer, name: str, rows: int, columns: int) -> Role:
    if isinstance(layer, (nn.Linear, nn.Embedding)):
        return PRODUCT if isinstance(layer, nn.Linear) else TABLE
    if "embed" in type(layer).__name__.lower():
        return TABLE
    attributes = vars(layer)
    as_in_pytorch = (attributes.get("out_features"), attributes.get("in_features")) == (rows, columns)
    is_recurrent, is_head = name.startswith(("weight_ih", "weight_hh")), rows > _VOCABULARY * columns
    return TRANSPOSED if as_in_pytorch or is_recurrent or is_head or attributes.get("transpose_y") is True else PRODUCT


def _in_programs(layer: Any) -> Iterator[tuple[str, Role]]:
    """A layer from `paddle.jit.load` has no sublayers to go by, but its programs say what they do."""
    for holder in layer._program_holder_dict.values():
        for name, value in zip(holder.persistable_names, getattr(holder, "persistable_vars", ()), strict=False):
            key = layer._persistable_var_name_dict.get(holder._suffix_varname_dict.get(name))
            readers = (op for op in value.all_used_ops() if op.num_operands() > 1)
            roles = (_by_op(op, value.shape) for op in readers if op.operand_source(1).is_same(value))
            yield from ((key, role) for role in roles if role)


def _by_op(op: Any, shape: Sequence[int]) -> Role | None:
    if op.name() in ("pd_op.conv2d", "pd_op.conv3d"):
        return _of_filters(shape, op.attrs()["groups"])
    if op.name() not in _BY_OP or len(shape) != 2:
        return None
    return TRANSPOSED if op.attrs().get("transpose_y") else _BY_OP[op.name()]
