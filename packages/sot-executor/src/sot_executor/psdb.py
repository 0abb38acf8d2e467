"""Probes for tests and debugging. Outside a translation they do little or nothing."""

from sot_executor.capture.probes import (
    assert_true,
    breakgraph,
    breakpoint,
    check_no_breakgraph,
    check_no_fallback,
    fallback,
    in_sot,
    print,
)

__all__ = [
    "assert_true",
    "breakgraph",
    "breakpoint",
    "check_no_breakgraph",
    "check_no_fallback",
    "fallback",
    "in_sot",
    "print",
]
