"""A static program's operations as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

_IN_PLACE_ONLY_BY_NAME = ("batch_norm_", "rnn_")  # the eager op writes the same statistics, or state
_WRITTEN = {"assign_out_": "output", "where_": "x"}  # otherwise it is the first operand
_HOUSEKEEPING = """
    op_callstack op_device op_namescope op_role op_role_var chunk_id origin_id struct_name stop_gradient persistable
    trainable is_distributed is_parameter need_clip with_quant_attr
    """.split()


class UnreadableError(Exception):
    """Its text says what the program does that eager ops cannot do in its place."""


@dataclass(eq=False)
class Variable:
    """Memory in the program. An op that works in place has the same one as an operand and as its result."""

    name: str
    dtype: str = ""  # a list of tensors has none
    is_written: bool = False
    definition: Operation | None = None


@dataclass(eq=False)
class Block:
    parameters: list[Variable]
    operations: list[Operation]


@dataclass(eq=False)
class Operation:
    op: str  # without "pd_op."
    operands: dict[str, Variable | None]
    attributes: dict[str, Any]
    results: list[Variable]  # those that the eager op gives
    blocks: list[Block] = field(default_factory=list)

    @property
    def positional(self) -> list[Variable]:
        return [x for x in self.operands.values() if x is not None]


class Reader:
    def __init__(self) -> None:
        self._variables: dict[str, Variable] = {}
        self._hidden: set[str] = set()

    def block(self, block: Any) -> Block:
        return Block([*map(self._define, block.args())], [*map(self._operation, block.ops)])

    def variable(self, value: Any) -> Variable:
        if value.id in self._hidden:
            raise UnreadableError(f"uses a result that eager {value.get_defining_op().name()} keeps to itself")
        return self._variables[value.id]

    def _define(self, value: Any) -> Variable:
        is_tensor = value.initialized() and value.is_dense_tensor_type()
        dtype = value.dtype.name.lower() if is_tensor else ""
        variable = self._variables[value.id] = Variable(f"v{len(self._variables)}", dtype)
        return variable

    def _operation(self, op: Any) -> Operation:
        name, sources, blocks = op.name().removeprefix("pd_op."), op.operands_source(), [*_blocks(op)]
        is_described = op.name().startswith("pd_op.") and not blocks and name != "select_input"
        names = op.get_input_names() if is_described else map(str, range(len(sources)))
        operands = {key: self.variable(x) if x.initialized() else None for key, x in zip(names, sources, strict=True)}
        attributes = {key: value for key, value in op.attrs().items() if key not in _HOUSEKEEPING}
        hidden: Sequence[bool] = op.get_output_intermediate_status() if is_described else [False] * op.num_results()
        shown = [x for x, is_hidden in zip(op.results(), hidden, strict=True) if not is_hidden]
        self._hidden.update(x.id for x, is_hidden in zip(op.results(), hidden, strict=True) if is_hidden)
        if name == "rnn_":
            self._hidden.add(shown[1].id)
        operation = Operation(name.removesuffix("_"), operands, attributes, [*map(self._define, shown)])
        operation.blocks = [*map(self.block, blocks)]
        for result in operation.results:
            result.definition = operation
        if name == "share_data_":
            self._variables[shown[0].id] = operation.positional[0]
        elif name.endswith("_") and name not in _IN_PLACE_ONLY_BY_NAME:
            self._overwrite(operation, shown[0], operands[_WRITTEN.get(name) or next(iter(operands))])
        return operation

    def _overwrite(self, operation: Operation, result: Any, target: Variable | None) -> None:
        """The pure op gives the variable new contents. Unlike an eager write, that cannot reach through a view."""
        assert target is not None
        if target.definition and target.definition.op in ("builtin.parameter", "data"):
            raise UnreadableError(f"writes to an argument or a weight, with {operation.op}_")
        self._variables[result.id] = operation.results[0] = target
        target.is_written = True


def _blocks(op: Any) -> Iterator[Any]:
    if op.name() == "pd_op.if":
        yield from (op.as_if_op().true_block(), op.as_if_op().false_block())
    elif op.name() == "pd_op.while":
        yield op.as_while_op().body()
    elif op.num_regions():
        raise UnreadableError(f"holds {op.name()}")
