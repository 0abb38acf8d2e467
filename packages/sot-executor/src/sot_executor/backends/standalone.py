"""A graph as a script that needs only Paddle, for reporting a fault or studying a kernel."""

from __future__ import annotations

import inspect
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from sot_executor.base.errors import TranslationWarning
from sot_executor.base.script import Script, tuple_of
from sot_executor.graph.function import FunctionGraph
from sot_executor.graph.ir import Input, Node, Opaque
from sot_executor.graph.replay import write_node
from sot_executor.graph.sizes import Symbol, hint

_TARGETS = {
    "Tensor": "paddle.Tensor",
    "Tensor.stop_gradient": "paddle.Tensor.stop_gradient.__set__",
    "set_grad_enabled": "paddle.base.core._set_has_grad",
}
_COPIED = ("grad", "backward", "clear_gradient")  # small functions of ours, which go into the script


def write_script(graph: FunctionGraph, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{graph.name}.py").write_text(as_script(graph), encoding="utf-8")
    except OSError as error:
        warnings.warn(f"SOT_EXPORT: {graph.name} was not written: {error}", TranslationWarning, stacklevel=1)


def as_script(graph: FunctionGraph) -> str:
    script = _Spelling("graph")
    for node in graph.nodes:
        if target := _target(node):
            script.targets[id(node.target)] = target
            write_node(script, node)
        else:  # it calls the user's code or ours, and computes nothing
            script.line(f"# left out: {node.op}")
            for old, new in node.renames.items():
                script.line(f"{new} = {old}")
    script.line(f"return {tuple_of(map(str, graph.outputs))}")
    return "\n".join(
        [
            f'"""{graph.name}, as sot captured it, with made-up inputs."""',
            "\nfrom __future__ import annotations\n\nimport numpy as np\nimport paddle\n\n",
            *dict.fromkeys(f"{inspect.getsource(node.target)}\n" for node in graph.nodes if node.op in _COPIED),
            f"def graph({', '.join(map(str, graph.inputs))}):",
            *script.lines,
            '\n\nif __name__ == "__main__":',
            *(f"    {name} = {_example(name)}" for name in graph.inputs),
            f"    for output in graph({', '.join(map(str, graph.inputs))}):",
            "        print(output.dtype, output.shape)\n",
        ]
    )


def _target(node: Node) -> str | None:
    if node.op in _TARGETS:
        return _TARGETS[node.op]
    if isinstance(node.result, Symbol):
        return node.target.__name__ if node.target in (min, max) else f"int.__{node.target.__name__}__"
    if node.op in _COPIED:
        return node.target.__name__
    if node.op.startswith("Tensor."):
        return f"paddle.{node.op}"
    if node.op.startswith("paddle."):
        return node.op
    if node.op.startswith("legacy."):
        return f"paddle._legacy_C_ops.{node.op.removeprefix('legacy.')}"
    return f"paddle._C_ops.{node.op}" if hasattr(paddle._C_ops, node.op) else None


def _example(name: Input) -> str:
    if isinstance(name, Symbol):
        return _literal(name.hint)
    shape = [*map(hint, name.shape)]
    if isinstance(name, Opaque):
        return f"np.zeros({shape}, {name.dtype!r})" if name.kind == "ndarray" else "None"
    data = f"np.random.uniform(0.1, 1, {shape})" if "float" in name.dtype else f"np.zeros({shape})"
    return f"paddle.to_tensor({data}, {name.dtype!r}, stop_gradient={name.stop_gradient})"


class _Spelling(Script):
    """Constants as source, since the script runs in another process."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.targets: dict[int, str] = {}

    def constant(self, obj: object, label: str = "") -> str:
        return self.targets.get(id(obj)) or _literal(obj)


def _literal(obj: Any) -> str:
    if isinstance(obj, np.generic):
        return f"np.{type(obj).__name__}({_literal(obj.item())})"
    if isinstance(obj, float) and not math.isfinite(obj):
        return f"float({str(obj)!r})"
    if isinstance(obj, paddle.base.core.Place):
        return "paddle.CPUPlace()" if obj.is_cpu_place() else "paddle.framework._current_expected_place()"
    if isinstance(obj, np.dtype) or (isinstance(obj, type) and issubclass(obj, np.generic)):
        return repr(np.dtype(obj).name)
    return str(obj) if isinstance(obj, paddle.dtype) else repr(obj)
