"""The evaluator in plain Python: it explains failures, and checks the one in C."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sot_guards.guards import Guard
from sot_guards.sources import Invocation, Source
from sot_guards.terms import Term


class CrossCheckError(AssertionError):
    """The C evaluator and the reference disagree: a bug in this package, or a `Call` source that is not pure."""


@dataclass(frozen=True, slots=True)
class Failure:
    """A guard that does not hold. The values are text, so that a failure keeps no argument alive."""

    guard: Guard
    expected: str
    found: str

    def __str__(self) -> str:
        return f"{self.guard} (expected {self.expected}, found {self.found})"


class Evaluator:
    """Reads each source of one call at most once, when it is first needed."""

    def __init__(self, target: object, args: Sequence[object]) -> None:
        self._call = Invocation(target, tuple(args))
        self._values: dict[Source, object] = {}

    def operands(self, term: Term) -> list[object]:
        for source in term.walk(self._values):
            self._values[source] = source.read(self._call, *[self._values[operand] for operand in source.operands])
        return [self._values[operand] for operand in term.operands]

    def value(self, source: Source) -> object:
        if source not in self._values:
            self._values[source] = source.read(self._call, *self.operands(source))
        return self._values[source]

    def first_failure(self, guards: Iterable[Guard]) -> Failure | None:
        for guard in guards:
            try:
                values = self.operands(guard)
                if guard.holds(*values):
                    continue
                found = guard.found(*values)
            except Exception as error:
                found = f"{type(error).__name__}: {error}"
            return Failure(guard, guard.expected(), found)
        return None

    def can_read(self, sources: Iterable[Source]) -> bool:
        try:
            for source in sources:
                self.value(source)
        except Exception:
            return False
        return True


def first_failure(guards: Iterable[Guard], target: object, args: Sequence[object]) -> Failure | None:
    """The first guard that fails for a call of `target` with these flat arguments, or None if all hold."""
    return Evaluator(target, args).first_failure(guards)


def cross_check(
    guards: Sequence[Guard], inputs: Sequence[Source], target: object, args: Sequence[object], accepted: bool
) -> None:
    """Raise unless the reference agrees with the C evaluator's verdict."""
    evaluator = Evaluator(target, args)
    failure = evaluator.first_failure(guards)
    if accepted == (failure is None and evaluator.can_read(inputs)):
        return
    if accepted:
        raise CrossCheckError(f"the C evaluator accepted a call, but {failure or 'an input cannot be read'}")
    raise CrossCheckError(f"the C evaluator rejected a call for which all of these hold: {list(guards)}")
