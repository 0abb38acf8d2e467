"""Running bench.py for the page, and noting what makes its figures doubtful."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

BENCHMARKS = Path(__file__).resolve().parents[1]

_QUIET = 0.85  # the least share of a core that eager gets on a quiet machine

Results: TypeAlias = dict[str, dict[str, Any]]  # by workload, then by contender, as bench.py writes them


@dataclass
class Laboratory:
    scratch: Path
    pictures: Path
    sot_failed: bool = False
    was_busy: bool = False

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def measure(
        self, suite: str, names: Sequence[str], contenders: Sequence[str], threads: int = 1, cache: Path | None = None
    ) -> Results:
        """The workloads whose names contain any of `names`, with an empty kernel cache unless one is given."""
        if suite != "suite" and "MODEL_LIBRARIES" not in os.environ:
            raise SystemExit("set MODEL_LIBRARIES to a folder that benchmarks/thirdparty.py has filled")
        folder = self.new_folder()
        options = [f"--suite={BENCHMARKS / suite}", f"--contenders={','.join(contenders)}", f"--threads={threads}"]
        command = [sys.executable, BENCHMARKS / "bench.py", *names, *options, "--tuned", "--json", folder / "results"]
        run = subprocess.run(command, env=os.environ | {"SOT_CACHE_DIR": str(cache or folder)}, check=False)
        results: Results = json.loads((folder / "results").read_text())["workloads"]
        self.sot_failed |= run.returncode != 0 or any(
            row["sot"]["stats"]["internal_errors"] for row in results.values()
        )
        self.was_busy |= any(row["eager"].get("cpu_per_wall", 1) < _QUIET for row in results.values())
        return results
