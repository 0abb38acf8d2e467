"""Running the benchmarks for the page, and noting what makes its figures doubtful."""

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
    results: Path  # a run whose file is here is not made again
    pictures: Path
    llama_cpp: Path
    sot_failed: bool = False
    was_busy: bool = False

    def measure(
        self, suite: str, names: Sequence[str], contenders: Sequence[str], threads: int = 1, freeze: str = ""
    ) -> Results:
        """The workloads whose names contain any of `names`."""
        if suite != "suite" and "MODEL_LIBRARIES" not in os.environ:
            raise SystemExit("set MODEL_LIBRARIES to a folder that benchmarks/thirdparty.py has filled")
        options = [f"--suite={BENCHMARKS / suite}", f"--contenders={','.join(contenders)}", f"--threads={threads}"]
        options += ["--tuned", *[f"--freeze={freeze}"] * bool(freeze)]
        label = "-".join(filter(None, [suite, *names, str(threads), freeze]))
        results: Results = self.run(label, "bench.py", [*names, *options])["workloads"]
        self.sot_failed |= any("error" in x["sot"] or x["sot"]["stats"]["internal_errors"] for x in results.values())
        self.was_busy |= any(row["eager"].get("cpu_per_wall", 1) < _QUIET for row in results.values())
        return results

    def time_llama_cpp(self, form: str) -> dict[str, float]:
        subprocess.run([BENCHMARKS / "build_llama_cpp.sh", self.llama_cpp], check=True)
        return self.run(f"llama.cpp-{form}", "llama_cpp.py", [str(self.llama_cpp / "bin"), form])[form]

    def run(self, label: str, script: str, arguments: Sequence[str]) -> Any:
        """What a script writes with `--json`. It starts with an empty kernel cache."""
        if not (file := self.results / f"{label}.json").exists():
            self.results.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, BENCHMARKS / script, *arguments, "--json", file]
                subprocess.run(command, env={**os.environ, "SOT_CACHE_DIR": cache}, check=False)
        return json.loads(file.read_text())
