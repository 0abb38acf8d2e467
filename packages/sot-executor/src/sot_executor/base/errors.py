"""What users may catch, and the mark that turns an exception into a graph break."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

E = TypeVar("E", bound=BaseException)

_MARK = "__SOT_EXTRA_INFO__"


class GraphBreakError(Exception):
    """A graph break or a fallback happened where it was forbidden."""


class InternalError(Exception):
    """A fault of the translator or of a backend. It is raised in strict mode only."""


class ExportError(Exception):
    """A graph cannot be written as a program that computes the same."""


class FrozenError(ValueError, RuntimeError):
    """A layer cannot be frozen, a frozen one cannot be loaded, or something has tried to change one."""


class TranslationWarning(UserWarning):
    """Code runs eagerly, and so more slowly, for a reason that the user should know."""


@dataclass
class SotExtraInfo:
    """A mark on an exception: with `need_breakgraph`, the work that raised it runs eagerly."""

    need_breakgraph: bool = False

    @classmethod
    def default(cls) -> SotExtraInfo:
        return cls()

    @classmethod
    def from_exception(cls, error: BaseException) -> SotExtraInfo:
        """The mark on `error`, which is given a default one if it has none."""
        mark = vars(error).get(_MARK)
        if not isinstance(mark, cls):
            # Paddle marks its own errors with a class of its own.
            mark = cls(bool(getattr(mark, "need_breakgraph", False)))
            mark.attach(error)
        return mark

    def set_need_breakgraph(self, need_breakgraph: bool) -> None:
        self.need_breakgraph = need_breakgraph

    def attach(self, error: E) -> E:
        vars(error)[_MARK] = self
        return error


def asks_for_break(error: BaseException) -> bool:
    """Read the mark without leaving one on an exception that goes on to the user."""
    return bool(getattr(vars(error).get(_MARK), "need_breakgraph", False))
