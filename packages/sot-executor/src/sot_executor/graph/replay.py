"""The reference evaluator: nodes as straight-line calls of Paddle's own ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sot_executor.base.script import Script, tuple_of
from sot_executor.graph.ir import Input, Node, Opaque, Var, tensors_in
from sot_executor.graph.sizes import Poly, Symbol
from sot_executor.weights.stored import Stored


def compile_replay(
    inputs: Sequence[Input], nodes: Sequence[Node], outputs: Sequence[Var]
) -> Callable[..., tuple[Any, ...]]:
    script = Script("replay")
    # Intermediates are dropped at their last use, so that peak memory is no more than eager's.
    last_use = {var: node for node in nodes for var in mentions(node)}
    kept = {*inputs, *outputs}
    for node in nodes:
        write_node(script, node)
        if dead := [v.name for v in mentions(node) if last_use[v] is node and v not in kept]:
            script.line(f"del {', '.join(dead)}")
    script.line(f"return {tuple_of(var.name for var in outputs)}")
    return script.compile(map(str, inputs))


def mentions(node: Node) -> list[Var]:
    names = dict.fromkeys([*node.operands(), *node.renames, *node.results()])
    return [name for name in names if isinstance(name, Var)]


def write_node(script: Script, node: Node) -> None:
    """Append the statements of one node, with each `Var` as a local of its own name."""
    call = script.call(
        script.constant(node.target, node.op),
        [_argument(script, arg) for arg in node.args],
        {name: _argument(script, arg) for name, arg in node.kwargs.items()},
    )
    script.line(call if node.result is None else f"{_pattern(node.result)} = {call}")
    for old, new in node.renames.items():
        script.line(f"{new} = {old}")
    for symbol, (position, axis) in node.defines.items():
        script.line(f"{symbol} = {tensors_in(node.result)[position]}.shape[{axis}]")
    if not node.writes and (symbols := node.sizes_from_data()):
        _write_check_if_empty(script, node, symbols)


def _write_check_if_empty(script: Script, node: Node, symbols: Sequence[Symbol]) -> None:
    """Paddle's ops treat empty tensors apart, so a shape rule cannot vouch for their results."""
    for var in (var for var in node.results() if var.dtype != "void" and var not in node.operands()):
        found = f"(list({var}.shape), str({var}.dtype), {var}.stop_gradient)"
        wanted = f"({_argument(script, list(var.shape))}, {f'paddle.{var.dtype}'!r}, {var.stop_gradient})"
        with script.block(f"if not ({' and '.join(map(str, symbols))}) and {found} != {wanted}"):
            script.line("raise ValueError('an op has given an unusual result for an empty tensor')")


def _argument(script: Script, arg: Any) -> str:
    if isinstance(arg, (Var, Opaque, Symbol, Poly)):
        return str(arg)
    if isinstance(arg, Stored):
        return f"{script.constant(arg, 'weight')}.tensor()"
    if type(arg) is list:
        return f"[{', '.join(_argument(script, item) for item in arg)}]"
    if type(arg) is tuple:
        return tuple_of(_argument(script, item) for item in arg)
    if type(arg) is slice and not all(p is None or type(p) is int for p in (arg.start, arg.stop, arg.step)):
        return f"slice{_argument(script, (arg.start, arg.stop, arg.step))}"
    return script.constant(arg)


def _pattern(result: Any) -> str:
    if isinstance(result, (list, tuple)):
        return tuple_of(map(_pattern, result))
    return result.name if isinstance(result, (Var, Symbol)) else "_"
