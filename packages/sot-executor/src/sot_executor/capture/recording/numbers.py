"""Whether an op could refuse a number that varies, on a later call that passes the guards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Opaque, Poly, Symbol, Var
from sot_executor.graph.ir import leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops import Op
from sot_guards import Call, Constant, Dimension, Source

_C_INT = 1 << 31


def may_be_refused(symbols: Symbols, op: Op, arguments: Mapping[str, Any]) -> bool:
    """Guards rule it out where they can, since an op that may fail cannot follow a write to an input."""
    numbers = [leaf for leaf in leaves([*arguments.values()]) if isinstance(leaf, (Poly, Symbol))]
    if not op.symbolic:
        return any(isinstance(number, Symbol) for number in numbers)
    if not all(_fits_a_c_int(symbols, number) for number in numbers if isinstance(number, Poly)):
        return True
    checked = [*map(arguments.get, op.checks.split())]
    if any(isinstance(leaf, (Var, Opaque)) for leaf in leaves(checked)):
        return True
    if not any(isinstance(leaf, (Poly, Symbol)) for leaf in leaves(checked)):
        return False
    return op.accepts is None or not _holds(symbols, op.accepts, checked)


def _fits_a_c_int(symbols: Symbols, number: Poly) -> bool:
    is_size = all(symbol.from_data or _comes_from_sizes(symbols.sources[symbol]) for symbol in number.symbols())
    return is_size or (symbols.less(number, _C_INT) and symbols.less(-_C_INT, number))


def _comes_from_sizes(source: Source) -> bool:
    if not isinstance(source, Call):
        return isinstance(source, Dimension)
    varying = [arg for arg in source.args if not isinstance(arg, Constant)]
    return bool(varying) and all(map(_comes_from_sizes, varying))


def _holds(symbols: Symbols, condition: Any, numbers: list[Any]) -> bool:
    def read(number: Any) -> tuple[Source, Any]:
        if isinstance(number, Symbol):
            return symbols.sources[number], number.hint
        return (
            (symbols.source_of_size(number), hint(number)) if isinstance(number, Poly) else (Constant(number), number)
        )

    sources, now = zip(*map(read, numbers), strict=True)
    return bool(symbols.derived(Call(condition, sources), bool(condition(*now)), depth=0).obj)
