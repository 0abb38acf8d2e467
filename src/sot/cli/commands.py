"""One function for each command. Its docstring is its help, and it returns the exit status."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import sot_env
from sot.cli.scripts import Context, UsageError, run_script

if TYPE_CHECKING:
    from sot_executor.tools.check import Checker
    from sot_executor.tools.drift import Drift
    from sot_executor.tools.explain.report import Report

_SECONDS_A_DAY = 24 * 60 * 60
_NO_PADDLE = "sot: the script did not import paddle, so nothing was translated\n"


def run(options: argparse.Namespace) -> int:
    """Run a script faster, unmodified.

    Calls of layers, and of functions that are given a tensor or a layer, are translated in the main thread.
    """
    return run_script(options.script)


def explain(options: argparse.Namespace) -> int:
    """Run a script, then report its graphs, breaks and retranslations."""
    page = options.html and options.html.absolute()  # the script may change the working folder
    if page and (page.is_dir() or not page.parent.is_dir() or not os.access(page.parent, os.W_OK)):
        raise UsageError(f"cannot write the page {str(options.html)!r}: give a file in a folder that you can write to")
    if page and page.suffix == ".py":
        raise UsageError(f"--html takes the page to write, and would overwrite {str(options.html)!r}")
    reports: list[Report] = []

    def listen() -> None:
        from sot_executor.reporting import events
        from sot_executor.tools.explain.report import Report

        reports.append(Report())
        events.in_every_thread.append(reports[0].record)

    with _output_to_standard_error() if options.json else contextlib.nullcontext():
        status = run_script(options.script, listen)
    if not reports:
        sys.stderr.write(_NO_PADDLE)
        listen()
    text = json.dumps(reports[0].as_dict(), indent=2) if options.json else f"\n{reports[0]}"
    _print(text)
    if page:
        try:
            page.write_text(reports[0].html(), encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"cannot write the page {str(options.html)!r}: {error.strerror}") from None
    return status


def check(options: argparse.Namespace) -> int:
    """Run a script, comparing each compiled graph with replay as it runs.

    The exit status is 1 if the script succeeds but a graph differs by more than rounding.
    """
    if options.freeze:
        return _check_frozen(options)
    checkers: list[Checker] = []

    def compare() -> None:
        from sot_executor.backends.choices import wrapping
        from sot_executor.tools.check import Checker

        checkers.append(Checker())
        scope.enter_context(wrapping(checkers[0]))

    with contextlib.ExitStack() as scope:
        status = run_script(options.script, compare)
    sys.stderr.write(f"sot check: {checkers[0]}\n" if checkers else _NO_PADDLE)
    return status or int(any(checker.first_difference for checker in checkers))


def _check_frozen(options: argparse.Namespace) -> int:
    drifts: list[Drift] = []

    def watch() -> Context:
        from sot_executor.tools.drift import Drift

        drifts.append(Drift(options.freeze))
        return drifts[0].watching

    status = run_script(options.script, watch)
    sys.stderr.write(f"sot check: {drifts[0]}\n" if drifts else _NO_PADDLE)
    return status or int(any(drift.has_failed for drift in drifts))


def config(options: argparse.Namespace) -> int:
    """List each setting, its value and where that came from."""
    origins = sot_env.origins()
    rows = [(f"SOT_{name.upper()}", _spelt(value), origins.get(name, "default")) for name, value in sot_env.settings()]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    _print("\n".join(f"{name:{widths[0]}}  {value:{widths[1]}}  {origin}" for name, value, origin in rows))
    for name, why in sot_env.ignored_variables().items():
        _print(f"\n{name} is set, but has no effect. {why}")
    return 0


def cache(options: argparse.Namespace) -> int:
    """Show or clear the cache of compiled code, or prune what has not been used lately.

    Other files in its folder are left alone.
    """
    from sot_kernels.runtime.disk_cache import DiskCache

    if not options.days >= 0:
        raise UsageError(f"--days must be 0 or more, not {options.days}")
    folder = sot_env.settings().cache_dir
    kernels = DiskCache(folder)
    files, size = kernels.usage()
    if options.action == "show":
        _print(f"{folder}: {files} files, {size / 2**20:.1f} MiB of at most {kernels.limit / 2**20:.0f} MiB")
        return 0
    try:
        kernels.clear() if options.action == "clear" else kernels.prune(options.days * _SECONDS_A_DAY)
    except OSError as error:
        raise UsageError(f"cannot remove files from {folder}: {error.strerror}") from None
    files_left, size_left = kernels.usage()
    _print(f"{folder}: removed {files - files_left} files, {(size - size_left) / 2**20:.1f} MiB")
    return 0


def _spelt(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def _print(text: str) -> None:
    """Whatever the terminal's encoding, and whether or not the reader has gone."""
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        sys.stdout.flush()


@contextlib.contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """At the level of the descriptor, which covers C code and child processes."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
