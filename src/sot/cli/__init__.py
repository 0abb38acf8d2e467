"""The `sot` command."""

from __future__ import annotations

import argparse
import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import sot_env
from sot.cli import commands
from sot.cli.scripts import UsageError

_DESCRIPTION = "A just-in-time compiler for PaddlePaddle. Its own options go before the script's name."


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if "command" not in options:
        parser.print_help()
        return 2
    command: Callable[[argparse.Namespace], int] = options.command
    try:
        sot_env.settings()
        return command(options)
    except (UsageError, sot_env.SettingsError) as error:
        sys.stderr.write(f"sot: {error}\n")
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sot", description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"sot {_version()}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(command: Callable[[argparse.Namespace], int], runs_script: bool = False) -> argparse.ArgumentParser:
        summary = (command.__doc__ or "").partition("\n")[0]
        sub = choices.add_parser(command.__name__, help=summary, description=command.__doc__, allow_abbrev=False)
        sub.set_defaults(command=command)
        if runs_script:
            sub.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, and its arguments")
        return sub

    add(commands.run, runs_script=True)
    explain = add(commands.explain, runs_script=True)
    explain.add_argument("--json", action="store_true", help="print JSON; the script's output goes to standard error")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one self-contained page")
    add(commands.check, runs_script=True).add_argument(
        "--freeze",
        choices=["float32", "bfloat16", "int8", "int4"],
        help="say instead how far the outputs of the script's layers move when they are frozen at this precision",
    )
    add(commands.config)
    cache = add(commands.cache)
    cache.add_argument("action", nargs="?", choices=["show", "clear", "prune"], default="show")
    cache.add_argument("--days", type=float, default=30, help="prune keeps what was used this lately (default: 30)")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("sot")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
