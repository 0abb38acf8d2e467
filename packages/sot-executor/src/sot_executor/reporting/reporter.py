"""Counting, logging, warning about and forbidding the places where a translation stops."""

from __future__ import annotations

import logging
import warnings
from dataclasses import dataclass

from sot_env import Settings
from sot_executor.base import reasons
from sot_executor.base.errors import GraphBreakError, InternalError, TranslationWarning
from sot_executor.base.locations import Location
from sot_executor.base.options import Options
from sot_executor.base.reasons import Scope, Stop
from sot_executor.reporting import collection, events
from sot_executor.reporting.counters import counts

logger = logging.getLogger("sot")
logger.setLevel(logging.INFO)  # what is logged is decided by `log_level`

EVENTS, GRAPHS, GUARDS, CODE = 1, 2, 3, 4


@dataclass(frozen=True, slots=True)
class Reporter:
    settings: Settings
    options: Options

    def log(self, level: int, message: str, *details: object) -> None:
        if self.settings.log_level >= level:
            if not logger.hasHandlers():
                logger.addHandler(logging.StreamHandler())
            logger.info(message, *details)

    @property
    def wants_details(self) -> bool:
        """Whether anyone will look at what is costly to find out."""
        return bool(self.settings.log_level or self.settings.collect_info or events.listeners())

    def tell(self, event: events.Event) -> None:
        for listener in events.listeners():
            listener(event)
        if self.settings.collect_info:
            collection.collect(event, self.settings)

    def stop(
        self, stop: Stop, where: Location | None, cause: BaseException | None = None, forbidden: bool = False
    ) -> None:
        """Raises if the user has forbidden such a stop."""
        reason = stop.reason
        message = f"{reason.scope.value}{f' at {where}' if where else ''}: {stop} [{reason.id}]"
        self.log(EVENTS, "%s", message)
        advice = f"{message}. {reason.hint}".strip()
        if reason.scope is Scope.NOTHING:
            return
        filename, lineno = (where.filename, where.lineno) if where else ("", 0)
        self.tell(events.Break(reason.id, reason.scope.value, str(stop), reason.hint, filename, lineno))
        if reason is reasons.INTERNAL_ERROR:
            counts["internal_errors"] += 1
            if self.settings.strict_mode:
                raise InternalError(message) from cause
        else:
            is_break = reason.scope is Scope.STEP
            counts["graph_breaks" if is_break else "fallbacks"] += 1
            if forbidden or self.options.fullgraph or (self.settings.strict_mode and not is_break):
                raise GraphBreakError(advice)
        if reason.warns:
            warn(advice, where)


def warn(message: str, where: Location | None) -> None:
    filename, lineno = (where.filename, where.lineno) if where else ("sot", 0)
    warnings.warn_explicit(message, TranslationWarning, filename, lineno)
