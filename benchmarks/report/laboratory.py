"""Running each measurement once, in a fresh process with the environment that it needs."""

from __future__ import annotations

import json
import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from bench import TUNED

from report import probes
from report.page import FAILED

_QUIET = 0.85  # the least share of a core that eager gets on a quiet machine

T = TypeVar("T")
Timings = dict[str, dict[str, float]]  # milliseconds a step, by workload and contender


class Setup(NamedTuple):
    contenders: tuple[str, ...] = ("eager", "sot")
    threads: int = 1
    tuned: bool = True


@dataclass
class Laboratory:
    scratch: Path
    pictures: Path
    torch_python: str
    sot_failed: bool = False
    was_busy: bool = False
    _timings: dict[tuple[str, Setup], dict[str, float]] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(cls, pictures: Path, torch_python: str) -> Iterator[Laboratory]:
        with tempfile.TemporaryDirectory() as scratch:
            lab = cls(Path(scratch), pictures, torch_python)
            lab.run(probes.write_bytecode)
            yield lab

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def run(self, probe: Callable[..., T], *args: Any, tuned: bool = True, cache: Path | None = None) -> T:
        spawn = multiprocessing.get_context("spawn")
        with self._environment(tuned, cache), ProcessPoolExecutor(1, spawn) as process:
            return process.submit(probe, *args).result()

    def timings(self, names: Iterable[str], setup: Setup | None = None) -> Timings:
        """As bench.py checks and times them. Tables that show the same workload show the same figure."""
        setup, names = setup or Setup(), list(names)
        if new := [name for name in names if (name, setup) not in self._timings]:
            measured = self.run(probes.take_turns, new, setup.contenders, setup.threads, tuned=setup.tuned)
            for name, results in measured.items():
                self._note(results)
                timings = {contender: result.get("ms", FAILED) for contender, result in results.items()}
                self._timings[name, setup] = timings
                self._timings.setdefault((name, Setup(threads=setup.threads, tuned=setup.tuned)), timings)
        return {name: self._timings[name, setup] for name in names}

    def from_cold(self, name: str) -> dict[str, float]:
        """One workload with a cache of its own: its times, sot's counters, and the seconds to steady state."""
        cache = self.new_folder()
        results = self.run(probes.take_turns, [name], Setup().contenders, 1, cache=cache)[name]
        self._note(results)
        found = {contender: result.get("ms", FAILED) for contender, result in results.items()}
        if "error" in results["sot"]:
            return found
        warm = self.run(probes.seconds_to_steady_state, name, "sot", cache=cache)
        self.sot_failed |= bool(results["sot"]["stats"]["internal_errors"])
        return {**found, **results["sot"]["stats"], "cold": results["sot"]["ready_s"], "warm": warm}

    def has_torch(self) -> bool:
        return (
            subprocess.run([self.torch_python, "-c", "import torch"], capture_output=True, check=False).returncode == 0
        )

    def twins(self, names: Iterable[str]) -> dict[str, Any]:
        folder = self.new_folder()
        self.run(probes.save_for_twins, list(names), folder)
        with self._environment(tuned=True):
            subprocess.run([self.torch_python, "-m", "report.twins", folder], cwd=Path(__file__).parents[1], check=True)
        return json.loads((folder / "results.json").read_text())

    def _note(self, results: dict[str, Any]) -> None:
        self.sot_failed |= "error" in results["sot"]
        self.was_busy |= results["eager"].get("cpu_per_wall", 1) < _QUIET

    @contextmanager
    def _environment(self, tuned: bool, cache: Path | None = None) -> Iterator[None]:
        """No tuning but ours, no cache but ours, and bytecode as an installation has it."""
        inherited = {name: value for name, value in os.environ.items() if name not in TUNED}
        ours = {
            "SOT_CACHE_DIR": str(cache or self.scratch / "kernels"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "inductor"),
            "PYTHONPYCACHEPREFIX": str(self.scratch / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",  # for PyTorch
            "KMP_BLOCKTIME": "1",  # ms: or idle threads of eager would spin through the next contender's turn
        }
        with mock.patch.dict(os.environ, inherited | ours | (TUNED if tuned else {}), clear=True):
            yield
