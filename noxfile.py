"""The project's checks. `nox` runs those that every change must pass, and `nox --list` shows the rest."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nox

nox.needs_version = ">=2025.10"
nox.options.default_venv_backend = "uv|virtualenv"  # uv links Paddle into each environment, where pip unpacks it
nox.options.download_python = "never"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile Paddle's modules again

ROOT = Path(__file__).parent.resolve()
PYTHONS = ["3.11", "3.12", "3.13"]
OLDEST_PADDLE = "3.2.2"
PACKAGES = {folder.name: folder for folder in sorted((ROOT / "packages").glob("sot-*"))}
PROJECTS = {**PACKAGES, "sot": ROOT}
C_TESTS = [
    "tests/hook",
    "tests/guards",
    "tests/native/test_native_backend.py",
    "tests/native/test_native_safety.py",
    "tests/training/test_training_bridge.py",
    "tests/training/test_training_dropout.py",
    "tests/training/test_training_lifetimes.py",
]
# These do not depend on the Python, so each runs on only one unless arguments ask for it.
TESTS_ONLY_ON = {
    "3.11": ["tests/kernels", "tests/native"],
    "3.12": ["tests/freezing", "tests/training", "tests/benchmarks", "tests/env", "tests/packaging"],
    "3.13": ["tests/sweep", *(f"tests/end_to_end/test_{name}.py" for name in ("command_line", "docs", "export"))],
}
PYTEST = ["pytest", "-q", "--numprocesses=2", "--dist=worksteal"]
CONFORMANCE = "tests/conformance/run.py"
CASES_ABOUT_PYTHON = [
    f"{group}." for group in "control_flow exceptions functions graph_breaks objects runtime side_effects".split()
]
EXPORTS = "tests/export/run.py"
FUZZERS = {
    "tests/fuzz/run.py": 6700,
    "tests/fuzz/fuzz_layers.py": 1500,
    "tests/fuzz/fuzz_tensors.py": 300,
}  # the programs on each Python
QUICKSTART = ROOT / "examples" / "quickstart.py"
DIST = ROOT / "dist"


def add_pyenv_versions_to_path() -> None:
    """pyenv's shims refuse to run the versions that are installed but not selected."""
    if shutil.which("pyenv"):
        versions = Path(subprocess.check_output(["pyenv", "root"], text=True).strip(), "versions")
        folders = [str(folder) for python in PYTHONS for folder in versions.glob(f"{python}.*[0-9]/bin")]
        os.environ["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])


add_pyenv_versions_to_path()


@nox.session(python=PYTHONS, allow_parallel=True)
def tests(session: nox.Session) -> None:
    """Run the tests and the conformance cases. Arguments go to pytest, which then runs alone."""
    install_tools(session, "test")
    install_project(session)
    elsewhere = [path for python, paths in TESTS_ONLY_ON.items() if python != session.python for path in paths]
    session.run(*PYTEST, *(session.posargs or (f"--ignore={path}" for path in elsewhere)))
    if not session.posargs:
        session.run("python", CONFORMANCE, *(() if session.python == PYTHONS[-1] else CASES_ABOUT_PYTHON))


@nox.session(python=PYTHONS[0], allow_parallel=True)
def packaging(session: nox.Session) -> None:
    """Install the project in each way that a user can, outside the checkout, and run it there."""
    build_distributions(session)
    wheels = sorted(DIST.glob("*.whl"))
    session.env["CFLAGS"] = "-O0 -g0"  # the wheels have shown that the C builds as it is released
    with clean_environment(session) as python:
        # With pip itself, since that is what users have, and it treats paths and URLs differently from uv.
        # It is slow to unpack Paddle, so uv links what the wheels depend on first.
        session.run("uv", "pip", "install", "--quiet", "--python", python, "pip", *wheels)
        pip = [python, "-m", "pip", "--quiet"]
        for source in (wheels, [f"git+{ROOT.as_uri()}"]):
            session.run(*pip, "uninstall", "--yes", *PROJECTS, external=True)
            session.run(*pip, "install", "--no-compile", *source, external=True)
            session.run(*pip, "check", external=True)
            session.run(python, shutil.copy(QUICKSTART, "."), external=True)
    for folder in PACKAGES.values():
        with clean_environment(session) as python:
            session.run("uv", "pip", "install", "--quiet", "--python", python, *rebuilding(), folder)
            Path("example.py").write_text(readme_examples(folder), encoding="utf-8")
            session.run(python, "example.py", external=True, silent=True)


@nox.session(python=PYTHONS[0], allow_parallel=True)
def lint(session: nox.Session) -> None:
    """Check style, types and imports."""
    # These tools only read the sources, so nothing is built.
    install_tools(session, "lint")
    session.install(*third_party_dependencies())
    session.env["PYTHONPATH"] = os.pathsep.join(str(folder / "src") for folder in PROJECTS.values())
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")
    session.run("mypy", env={"PYTHONPATH": None})


@nox.session(python=PYTHONS, default=False)
def conformance(session: nox.Session) -> None:
    """Compare translated code with eager code on the conformance cases alone. Arguments go to their runner."""
    install_project(session)
    session.run("python", CONFORMANCE, *session.posargs)


@nox.session(python=PYTHONS, default=False)
def probes(session: nox.Session) -> None:
    """Look for crashes, hangs, leaks and high peaks of memory, each in its own process. Arguments go to the runner."""
    install_project(session)
    session.run("python", "tests/probes/run.py", *session.posargs)


@nox.session(python=PYTHONS[0], default=False)
def export(session: nox.Session) -> None:
    """Export a model of each of Paddle's families, and check it at other sizes. Arguments go to the runner."""
    install_project(session)
    session.run("python", EXPORTS, *session.posargs)


@nox.session(default=False)
def loaded(session: nox.Session) -> None:
    """Save each case of the sweep, and compare sot on the loaded model with Paddle. Arguments go to the runner."""
    install_tools(session, "test")
    install_project(session)
    session.run("python", "tests/export/loaded.py", *session.posargs)


@nox.session(default=False)
def dist(session: nox.Session) -> None:
    """Build every package's sdist and wheel for release, into dist/."""
    build_distributions(session)


@nox.session(python=PYTHONS[0], default=False)
def bench(session: nox.Session) -> None:
    """Write the tables and the chart of docs/performance.md. Arguments go to benchmarks/performance.py."""
    install_tools(session, "bench")
    install_project(session, "pip")
    install_libraries(session)
    session.install("onnx", "onnxruntime", "openvino", "packaging", "gguf")
    session.install("huggingface-hub", "safetensors", "tokenizers")
    session.install("--no-deps", "paddle2onnx==2.1.0")  # it asks for a build of Paddle that no index has
    session.run(
        "python", "benchmarks/performance.py", f"--llama-cpp={session.cache_dir / 'llama.cpp'}", *session.posargs
    )


@nox.session(python=PYTHONS[0], default=False)
def libraries(session: nox.Session) -> None:
    """Install published model libraries, then check, time and export their models. Arguments go to bench.py."""
    install_project(session, "pip")
    install_libraries(session)
    options = ["--suite", "benchmarks/libraries", "--tuned", "--contenders", "eager,sot", *session.posargs]
    session.run("python", "benchmarks/bench.py", *options)
    if not session.posargs:
        session.run("python", EXPORTS, "nlp_", "seg_", "more_")


@nox.session(python=PYTHONS[0], default=False)
def oldest_paddle(session: nox.Session) -> None:
    """Run the tests and the conformance cases on the oldest supported Paddle."""
    install_tools(session, "test")
    install_project(session, f"paddlepaddle=={OLDEST_PADDLE}")
    session.run(*PYTEST)
    session.run("python", CONFORMANCE, *session.posargs)


@nox.session(python=PYTHONS, default=False)
def asan(session: nox.Session) -> None:
    """Run the tests of the C extensions under AddressSanitizer. Needs Linux and gcc. Arguments go to pytest."""
    install_tools(session, "test")
    flags = "-fsanitize=address -fno-omit-frame-pointer -g -O1 -UNDEBUG -Wall -Wextra"
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, so that no later build picks up the instrumented objects.
        ignored = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info")
        copy = shutil.copytree(ROOT, Path(scratch, "sot"), ignore=ignored)
        session.install(str(copy), env={"CC": "gcc", "CFLAGS": flags, "LDFLAGS": "-fsanitize=address"})
    # The sanitizer can pass on Paddle's C++ exceptions only if their library is loaded when it starts.
    libraries = [["gcc", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so.6")]
    sanitized = {
        "LD_PRELOAD": ":".join(subprocess.check_output(find, text=True).strip() for find in libraries),
        # At exit CPython frees little, and Paddle pairs new[] with delete. The reference-count tests cover leaks.
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:allocator_may_return_null=1",
        # The sanitizer's dlopen ignores the path on which Paddle keeps MKL.
        "LD_LIBRARY_PATH": f"{Path(session.bin).parent}/lib/python{session.python}/site-packages/paddle/libs",
        "PYTHONMALLOC": "malloc",  # its own allocator would hide objects from the sanitizer
    }
    session.run("pytest", "-q", "--capture=sys", *C_TESTS, *session.posargs, env=sanitized)


@nox.session(python=PYTHONS, default=False)
def fuzz(session: nox.Session) -> None:
    """Compare random programs with eager code, other ones on each Python. Arguments go to each runner."""
    install_project(session)
    for runner, count in FUZZERS.items():
        first = PYTHONS.index(str(session.python)) * count
        session.run("python", runner, f"--first={first}", f"--count={count}", *session.posargs)


@nox.session(python=PYTHONS, default=False)
def cpython(session: nox.Session) -> None:
    """Run modules of CPython's own regression tests, translated. Arguments go to their runner."""
    install_project(session)
    session.run("python", "tests/cpython/run.py", *session.posargs)


def install_tools(session: nox.Session, group: str) -> None:
    """Install one dependency group, at its pinned versions."""
    tools = nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), group)
    session.install("--constraint", str(ROOT / "constraints.txt"), *tools)


def install_project(session: nox.Session, *more: str) -> None:
    """Install every package, editable, with the kernel cache that .ci/run shares, or else an empty one."""
    editable = [f"--editable={folder}" for folder in PROJECTS.values()]
    session.install(*(rebuilding() if session.venv_backend == "uv" else []), *editable, *more)
    own = str(Path(session.bin).resolve().with_name("kernels"))
    session.env["SOT_CACHE_DIR"] = os.environ.get("TEST_KERNEL_CACHE", own)


def install_libraries(session: nox.Session) -> None:
    """Install the published model libraries with the session's pip, unless MODEL_LIBRARIES names their folder."""
    if "MODEL_LIBRARIES" not in os.environ:
        session.env["MODEL_LIBRARIES"] = folder = str(session.cache_dir / "libraries")
        session.run("python", "benchmarks/thirdparty.py", folder)


def third_party_dependencies() -> list[str]:
    """What the packages need, apart from each other. A package with a metadata hook lists them in its table."""
    found: list[str] = []
    for folder in PACKAGES.values():
        config = nox.project.load_toml(folder / "pyproject.toml")
        hook = config.get("tool", {}).get("hatch", {}).get("metadata", {}).get("hooks", {}).get("custom")
        found += (hook or config["project"]).get("dependencies", [])
    return [requirement for requirement in found if not requirement.startswith("sot-")]


def rebuilding() -> list[str]:
    """Options without which uv would reuse its earlier build of a folder whose sources have changed."""
    return [f"--reinstall-package={name}" for name in PROJECTS]


def build_distributions(session: nox.Session) -> None:
    """Fill dist/. Each wheel is built from its sdist, which proves the sdist complete."""
    install_tools(session, "dist")
    shutil.rmtree(DIST, ignore_errors=True)
    for folder in PROJECTS.values():
        session.run("uv", "build", "--quiet", "--out-dir", DIST, folder, env={"BUILD_SOT_RELEASE": "1"})
    for sdist in DIST.glob("*.tar.gz"):
        with tarfile.open(sdist) as tar:
            require_files(session, sdist, tar.getnames())
    for wheel in DIST.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            require_files(session, wheel, archive.namelist())
            if any(b"file:" in archive.read(name) for name in archive.namelist() if name.endswith("/METADATA")):
                session.error(f"{wheel.name} depends on a folder of this machine")


def require_files(session: nox.Session, archive: Path, members: list[str]) -> None:
    """Fail unless a distribution has the files that a build can drop unnoticed."""
    if missing := {"LICENSE", "py.typed"} - {Path(member).name for member in members}:
        session.error(f"{archive.name} lacks {', '.join(sorted(missing))}")


@contextmanager
def clean_environment(session: nox.Session) -> Iterator[str]:
    """Work in an empty folder outside the checkout, and give the Python of an empty environment there."""
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        session.env["SOT_CACHE_DIR"] = str(Path(scratch, "kernels"))
        session.run("python", "-m", "venv", "--without-pip", "venv")
        yield str(Path(scratch, "venv", "bin", "python"))


def readme_examples(folder: Path) -> str:
    """The Python examples of a package's README, as one script."""
    readme = (folder / "README.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    if not examples:
        raise ValueError(f"the README of {folder.name} has no example")
    return "\n".join(examples)
