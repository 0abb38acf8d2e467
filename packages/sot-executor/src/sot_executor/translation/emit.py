"""The function that a cache hit calls: the graph, then the Python effects, then the return or side exit."""

from __future__ import annotations

import linecache
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import paddle

from sot_executor.backends.choices import resolve
from sot_executor.backends.standalone import write_script
from sot_executor.base.script import Script, tuple_of
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.trace.scratch import Scratch
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Origin, Statement, TensorRef, Value
from sot_executor.graph import FunctionGraph, Input, Node, Poly, Symbol, Var, verify
from sot_executor.graph.ir import inputs_of
from sot_executor.graph.sizes import is_from_data, terms_of
from sot_executor.ops.modes import GRAD
from sot_executor.reporting import events
from sot_executor.reporting.counters import counts
from sot_executor.reporting.reporter import CODE, GRAPHS, Reporter
from sot_executor.translation import headroom
from sot_executor.translation.dead_stores import dead_stores, transient_tensors
from sot_executor.translation.runner import GraphRunner
from sot_executor.translation.specialisation import specialising
from sot_guards import DECLINED, Constant, CustomCode, Source, interrupts

_DISPLAYS: Mapping[Any, Callable[[list[str]], str]] = {
    opcodes.build_tuple: tuple_of,
    opcodes.build_list: lambda items: f"[{', '.join(items)}]",
    opcodes.build_dict: lambda flat: "{" + ", ".join(map("{}: {}".format, flat[::2], flat[1::2])) + "}",
}


class Emitter:
    def __init__(self, t: Trace, reporter: Reporter, needed: Iterable[Value]) -> None:
        """`needed` is every value that the last line will mention."""
        self._t, self._reporter = t, reporter
        self.script = Script("translated")
        self._inputs: dict[Source, str] = {}
        self._names: dict[Statement, str] = {}
        results = [value.origin for value in needed]
        roots = [*_visible_effects(t, results), *results]
        statements, outputs = _live(roots, without=dead_stores(_live(roots)[0]))
        self._transient = transient_tensors(t, statements)
        self._from_data: dict[Symbol, str] = {}
        if t.tape.nodes:
            tensors = [ref.var for ref in outputs if ref not in self._transient]
            if t.symbols.data.count:
                self._carry_sizes([*roots, *(x for s in statements for x in (*s.args, *s.kwargs.values()))], tensors)
            self._write_graph(tensors)
            for symbol, size in self._from_data.items():
                self.script.line(f"{symbol} = {size}")
        for statement in statements:
            self._write_statement(statement)

    def name(self, value: Value) -> str:
        return self._expression(value.origin)

    def names(self, values: Iterable[Value]) -> str:
        return tuple_of(map(self.name, values))

    def finish(self, last_line: str) -> CustomCode:
        self.script.line(last_line)
        function = self.script.compile(self._inputs.values())
        self._reporter.log(CODE, "%s", "".join(linecache.getlines(function.__code__.co_filename)))
        return CustomCode(function, tuple(self._inputs))

    def _expression(self, origin: Origin) -> str:
        if isinstance(origin, Statement):
            return self._names[origin]
        if isinstance(origin, TensorRef):
            return "None" if origin in self._transient else origin.var.name
        if isinstance(origin, Poly) and is_from_data(size := self._t.symbols.simplify(origin)):
            terms = ([str(scale), *map(self._symbol, monomial)] for monomial, scale in terms_of(size))
            return f"({' + '.join(map('*'.join, terms))})"
        source = self._t.symbols.source_of_size(origin) if isinstance(origin, Poly) else origin
        if isinstance(source, Constant):
            return self.script.constant(source.value)
        return self._inputs.setdefault(source, f"i{len(self._inputs)}")

    def _symbol(self, symbol: Symbol) -> str:
        return symbol.name if symbol.from_data else self._expression(self._t.symbols.sources[symbol])

    def _carry_sizes(self, origins: Iterable[Origin], outputs: list[Var]) -> None:
        """A size that depends on data leaves the graph in the shape of an output, if need be of an empty one."""
        tape, simplify = self._t.tape, self._t.symbols.simplify
        for symbol in (x for origin in origins if isinstance(origin, Poly) for x in inputs_of(simplify(origin))):
            if isinstance(symbol, Symbol) and symbol.from_data and symbol not in self._from_data:
                size = Poly.of(symbol)
                if (var := next((x for x in outputs if x.shape[:1] == (size,)), None)) is None:
                    outputs.append(var := tape.var("float32", (size, 0), stop_gradient=True, device="cpu"))
                    args = [size, 0], paddle.float32, paddle.CPUPlace()
                    tape.nodes.append(Node("empty", paddle._C_ops.empty, args, result=var))
                self._from_data[symbol] = f"{var}.shape[0]"

    def _write_statement(self, statement: Statement) -> None:
        args = [self._expression(origin) for origin in statement.args]
        function = statement.function
        display = next((display for known, display in _DISPLAYS.items() if known is function), None)
        if display:
            text = display(args)
        else:
            kwargs = {name: self._expression(origin) for name, origin in statement.kwargs.items()}
            text = self.script.call(self.script.constant(function, getattr(function, "__name__", "")), args, kwargs)
        self._names[statement] = f"v{len(self._names)}"
        self.script.line(f"{self._names[statement]} = {text}")

    def _write_graph(self, outputs: list[Var]) -> None:
        t, script = self._t, self.script
        size = sum(not node.stateful for node in t.tape.nodes)
        number = counts["graphs"]
        counts["graphs"] += bool(size)
        graph, sources, examples = t.tape.graph(outputs, t.symbols, f"graph{number}")
        verify(graph)
        self._reporter.log(GRAPHS, "%s", graph)
        backend = t.options.backend or t.settings.backend
        if size < max(t.settings.min_graph_size, 1) or number in t.settings.force_fallback_sir_ids:
            backend = "replay"
        if size:
            name = backend if isinstance(backend, str) else "custom"
            self._reporter.tell(events.Captured(graph, name, _began_with_gradients(graph), examples))
            if t.settings.export:
                write_script(graph, t.settings.export)
        compiler = specialising(resolve(backend), t) if backend == "native" else resolve(backend)
        runner = GraphRunner(graph, compiler, self._reporter, script.namespace, t.failure_site, t.tape.wrote_input)
        if not isinstance(backend, str):
            runner.compile_with_users_backend(examples)
        self._write_run(runner, graph, dict(zip(graph.inputs, map(self._expression, sources), strict=True)))

    def _write_run(self, runner: GraphRunner, graph: FunctionGraph, names: Mapping[Input, str]) -> None:
        script, rollback = self.script, runner.rollback
        inputs, results = tuple_of(names.values()), tuple_of(var.name for var in graph.outputs)
        declined, saved = script.constant(DECLINED, "declined"), "[]" if rollback.is_empty else "saved"
        if not runner.can_be_given_up:
            self._write_memory_check(graph, names, declined)
        if not rollback.is_empty:
            script.line(f"saved = {script.constant(rollback.save, 'save')}({inputs if rollback.reads_inputs else ()})")
        with script.block("try"):
            script.line(f"{results} = run({', '.join(names.values())})")
        with script.block("except BaseException as error"):
            script.line(f"outputs = {script.constant(runner.recover, 'recover')}(error, {saved}, {inputs})")
            with script.block(f"if outputs is {declined}"):
                script.line("return outputs")
            script.line(f"{results} = outputs")
        if self._t.is_protected and runner.can_be_given_up:
            # Raising it later would pass a handler that the ops were written under.
            with script.block(f"if {script.constant(interrupts.is_pending, 'is_interrupted')}()"):
                script.line(f"return {script.constant(runner.give_up, 'give_up')}({saved})")

    def _write_memory_check(self, graph: FunctionGraph, names: Mapping[Input, str], declined: str) -> None:
        peak, largest = headroom.memory_needed(graph)
        if any(peak) or peak[()] > headroom.SMALLEST_CHECKED:
            total, one = (
                " + ".join(
                    "*".join([str(scale), *(names.get(x, str(x.hint)) for x in term)]) for term, scale in size.items()
                )
                for size in (peak, largest)
            )
            has_room = f"{self.script.constant(headroom.has_room, 'has_room')}({total}, {one})"
            with self.script.block(f"if {total} > {headroom.SMALLEST_CHECKED} and not {has_room}"):
                self.script.line(f"return {declined}")


def _began_with_gradients(graph: FunctionGraph) -> bool:
    """Only changes of the mode are recorded, so the first one tells what it was before."""
    return next((not node.arguments["setting"] for node in graph.nodes if node.op == GRAD.op), bool(GRAD.get()))


def _visible_effects(t: Trace, results: Sequence[Origin]) -> list[Statement]:
    """Without the filling of scratch containers."""

    def without(scratches: Iterable[Scratch]) -> list[Statement]:
        skipped = {statement for scratch in scratches for statement in scratch.filling(t.effects)}
        return [effect for effect in t.effects if effect not in skipped]

    def dropped(scratches: list[Scratch]) -> list[Scratch]:
        """They are tried together, since one may go into another."""
        statements, _ = _live([*without(scratches), *results]) if scratches else ([], [])
        unseen = [scratch for scratch in scratches if scratch.is_dropped_unseen(statements, results)]
        return unseen if unseen == scratches else dropped(unseen)

    # One that is shared is guarded too, so that a later call that has it alone gets a translation of its own.
    scratches = dropped([scratch for scratch in t.scratches if scratch.filling(t.effects)])
    for scratch in scratches:
        t.assume_ahead_of(scratch.source, scratch.guard)
    return without(dropped([scratch for scratch in scratches if scratch.was_unshared]))


def _live(roots: Sequence[Origin], without: Container[Statement] = ()) -> tuple[list[Statement], list[TensorRef]]:
    """What the roots depend on: an object that is needed brings with it every change made to it."""
    statements: set[Statement] = set()
    tensors: dict[TensorRef, None] = {}
    pending = list(reversed(roots))
    while pending:
        origin = pending.pop()
        if isinstance(origin, Statement) and origin not in statements and origin not in without:
            statements.add(origin)
            pending += reversed([*origin.args, *origin.kwargs.values(), *origin.edits])
        elif isinstance(origin, TensorRef) and origin not in tensors:
            tensors[origin] = None
            pending += origin.edits
    return sorted(statements, key=operator.attrgetter("serial")), list(tensors)
