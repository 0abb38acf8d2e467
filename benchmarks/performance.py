"""Measure sot, and write the tables and the chart of docs/performance.md. Needs Linux and a quiet machine.

Each section rewrites its own table as soon as it is measured. The exit status is non-zero if sot failed a workload.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path

from report.laboratory import Laboratory
from report.page import Page
from report.sections import SECTIONS, machine

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = f"from {', '.join(SECTIONS)}; by default all"
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=choices)
    parser.add_argument("--page", type=Path, default=PAGE, help="a copy of the page, to write to instead")
    parser.add_argument("--results", type=Path, metavar="DIR", help="keep each run's results here, and reuse them")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="where llama.cpp is, or is to be, built")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)!r}; choose {choices}")

    page = Page(args.page)
    with tempfile.TemporaryDirectory() as scratch:
        lab = Laboratory(args.results or Path(scratch), args.page.parent, args.llama_cpp or Path(scratch, "llama.cpp"))
        if not args.sections:
            page.replace("machine", machine())
        elsewhere = "" if page.part("machine") == machine() else f"\n\nThis table is from another machine: {machine()}"
        for name in args.sections or SECTIONS:
            start = time.perf_counter()
            text = SECTIONS[name](lab) + elsewhere
            page.replace(name, text)
            print(f"\n{name}, in {time.perf_counter() - start:.0f} s\n\n{text}\n", flush=True)
    if lab.was_busy:
        print("warning: the machine was busy, so these timings are unreliable")
    return int(lab.sot_failed)


if __name__ == "__main__":
    sys.exit(main())
