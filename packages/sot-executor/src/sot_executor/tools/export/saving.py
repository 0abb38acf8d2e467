"""Building a model's program, and writing the files that `paddle.jit.save` would."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

import paddle
from paddle.base import core

from sot_executor.backends.pir.static_mode import Executable, Program, Value, as_tensor, building, ops, placeholder
from sot_executor.backends.pir.static_program import build
from sot_executor.base.errors import ExportError
from sot_executor.graph.comparison import difference
from sot_executor.paddle_abi.tensors import dense
from sot_executor.tools.export.arithmetic import Values, mentions_size
from sot_executor.tools.export.capture import Model
from sot_executor.tools.export.writes import check_writes
from sot_guards import Argument


def save(model: Model, path: Path) -> None:
    """Earlier files of that name are replaced only once the new program has given the example's results."""
    check_writes(model.graph)
    program, weights = _program_of(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sot-export-", dir=path.parent) as scratch:
        code, data = (Path(scratch, path.name + suffix) for suffix in (".json", ".pdiparams"))
        core.serialize_pir_program(program, str(code))
        if not any(node.random for node in model.graph.nodes):
            _verify(model, code, weights)
        if names := sorted(weights):
            core.save_combine_func([weights[name].get_tensor() for name in names], names, str(data), True, False, False)
            data.replace(path.parent / data.name)
        else:
            (path.parent / data.name).unlink(missing_ok=True)  # an earlier model's, which would be loaded with this one
        code.replace(path.parent / code.name)


def _program_of(model: Model) -> tuple[Program, dict[str, paddle.Tensor]]:
    """Every tensor or array that is not an argument becomes a weight."""
    given = list(zip(model.graph.inputs, model.sources, model.examples, strict=True))
    fixed = [(name, x) for name, source, x in given if not (isinstance(source, Argument) or mentions_size(source))]
    weights = {f"weight_{name}": dense(as_tensor(x)) for name, x in fixed if getattr(name, "dtype", "")}
    with building() as declarations:
        for name, weight in weights.items():
            ops.set_parameter(placeholder(name, weight.shape, weight.dtype), name)
    with building() as program:
        program.set_parameters_from(declarations)
        arguments = {
            at: placeholder(
                x.name, [None if axis in x.axes else n for axis, n in enumerate(x.example.shape)], x.example.dtype
            )
            for at, x in model.inputs.items()
        }
        values = Values(model.graph, model.sources, arguments)
        values.update({name: arguments[source.index] for name, source, _ in given if isinstance(source, Argument)})
        values.update({name: _parameter(key) if (key := f"weight_{name}") in weights else x for name, x in fixed})
        build(model.graph, values)
        for at, var in enumerate(model.graph.outputs):
            ops.fetch(values[var], f"fetch_name_{at}", at).persistable = True
    return program, weights


def _parameter(name: str) -> Value:
    value = ops.parameter(name)
    value.persistable = value.stop_gradient = True
    return value


def _verify(model: Model, file: Path, weights: Mapping[str, paddle.Tensor]) -> None:
    program = core.pir.Program()
    try:
        core.deserialize_pir_program(str(file), program)
        run = Executable(program, [f"fetch_name_{at}@fetch" for at in range(len(model.results))])
        found = run({**weights, **{x.name: x.example for x in model.inputs.values()}})
    except Exception as error:
        raise ExportError(f"cannot export: Paddle refused the program: {error}") from None
    for position, problem in enumerate(map(difference, model.results, found)):
        if problem:
            raise ExportError(f"cannot export: result {position} of the program {problem}")
