import json
import os
import subprocess
import sys
import time

import pytest

from sot.cli import main

MODEL = """\
import os, sys
assert "paddle" not in sys.modules
os.environ["FLAGS_call_stack_level"] = "0"
import paddle
import sibling

def scaled(x):
    y = paddle.exp(x) * sibling.FACTOR
    return y + 1 if y.sum() > 0 else y

print([scaled(paddle.zeros([n])).tolist() for n in (1, 1, 2, 2)], sys.argv[1:], __name__)
print(paddle.get_flags("FLAGS_call_stack_level"))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "sibling.py").write_text("FACTOR = 2\n")
    (tmp_path / "elsewhere").mkdir()

    def run(source, *command, arguments=(), **environment):
        (tmp_path / "script.py").write_text(source)
        return subprocess.run(
            [sys.executable, *(["-m", "sot", *command] if command else []), "../script.py", *arguments],
            cwd=tmp_path / "elsewhere",
            env={**os.environ, "PYTHONWARNINGS": "ignore", **environment},
            capture_output=True,
            text=True,
            check=False,
        )

    return run


def test_run_keeps_arguments_output_and_status_and_translates(run):
    source, arguments = MODEL + "sys.exit(3)", ["--json", "a b", "-h"]
    plain = run(source, arguments=arguments)
    fast = run(
        source, "run", arguments=arguments, SOT_COLLECT_INFO="compile_count,subgraph_info", SOT_SERIALIZE_INFO="1"
    )
    assert (fast.returncode, fast.stdout) == (3, plain.stdout)
    reports = json.loads(fast.stderr)
    assert (reports["compile_count"]["scaled"], len(reports["subgraph_info"])) == (2, 4)


@pytest.mark.parametrize(
    "source", ["def f():\n    raise KeyError(__file__[-9:])\nf()", "raise SystemExit('why')", "1 +", "pass"]
)
def test_run_ends_as_python_does(run, source):
    plain, fast = run(source), run(source, "run")
    assert (fast.returncode, fast.stdout, fast.stderr) == (plain.returncode, plain.stdout, plain.stderr)


def test_explain_ends_with_the_report_even_if_the_script_fails(run, tmp_path):
    done = run(MODEL + "os.chdir('..'); 1 / 0", "explain", "--html", "page.html", SOT_CE_DEBUG_MODE="1")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr and '"breakgraph_reason"' in done.stderr
    assert done.stdout.index("__main__") < done.stdout.index("script.py:9: graph break [tensor-branch]")
    assert "<svg" in (tmp_path / "elsewhere" / "page.html").read_text(encoding="utf-8")


def test_explain_json_is_alone_on_standard_output(run):
    done = run(MODEL, "explain", "--json", SOT_COLLECT_INFO="breakgraph_reason[details]")
    report = json.loads(done.stdout)
    assert {(each["id"], each["lineno"]) for each in report["breaks"]} == {("tensor-branch", 9)}
    assert report["retranslations"][0]["new"] == "float32[2] on cpu"
    assert "__main__" in done.stderr and "     2  " in done.stderr and "script.py:9: tensor-branch" in done.stderr


@pytest.mark.needs_paddle_3_3("has small graphs replayed")
def test_check_passes_a_sound_backend(run):
    done = run(MODEL, "check")
    assert (done.returncode, done.stderr) == (0, "sot check: no difference from replay (graphs: 4, runs: 4)\n")


def test_check_names_the_first_graph_that_differs(run):
    source = """\
import paddle, sot
def bump(x):
    return x.add_(paddle.rand([2])) * 2
sound = sot.symbolic_translate(bump, backend=lambda graph, _: lambda x: graph(x))
wrong = sot.symbolic_translate(bump, backend=lambda graph, _: lambda x: [graph(x)[0] + 1])
for f in (sound, sound, wrong, wrong):
    f(paddle.zeros([2]))
"""
    done = run(source, "check")
    assert done.returncode == 1
    assert (
        "graph1 differs from replay" in done.stderr
        and "Tensor.__mul__ at " in done.stderr
        and "script.py:3" in done.stderr
    )


def test_exported_graphs_run_as_scripts(run, tmp_path):
    source = """\
import numpy as np, paddle
def f(x, array):
    with paddle.no_grad():
        y = paddle.full([x.shape[0], 1], float("-inf")).astype("float64") + x[:, ::2].astype("float64")
    return paddle.nn.functional.pad(y, [1, 1, 0, 0], data_format="NCL"), paddle.to_tensor(array) * np.float32(2)
for n in (2, 3):
    f(paddle.ones([n, 4]), np.arange(3))
"""
    assert run(source, "run", SOT_EXPORT="graphs").returncode == 0
    script = (tmp_path / "elsewhere" / "graphs" / "graph1.py").read_text()
    assert "sot" not in script.partition("\n")[2]
    assert run(script).stdout.startswith("paddle.float64")


@pytest.fixture
def sot_command(tmp_path, monkeypatch, capsys):
    import sot_env

    def command(*argv, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        sot_env.active._process.cache_clear()
        try:
            status = main(argv)
        except SystemExit as request:
            status = request.code
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    yield command
    sot_env.active._process.cache_clear()


def test_config_gives_each_value_and_its_origin(sot_command, tmp_path):
    (tmp_path / ".env").write_text("# mine\nSOT_LOG_LEVEL=2\n")
    status, output, _ = sot_command("config", STRICT_MODE="yes", SOT_ENABLE_GUARD_TREE="1")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines() if line}
    assert status == 0
    assert rows["SOT_LOG_LEVEL"].startswith("2 ") and "line 2" in rows["SOT_LOG_LEVEL"]
    assert rows["SOT_STRICT_MODE"].startswith("true ") and "environment" in rows["SOT_STRICT_MODE"]
    assert rows["SOT_BACKEND"] == "native the default"
    assert "no effect" in rows["SOT_ENABLE_GUARD_TREE"]


@pytest.mark.needs_paddle_3_3("has small graphs replayed")
def test_cache_is_shown_pruned_and_cleared(sot_command, run, tmp_path):
    folder = tmp_path / "kernels"
    run(MODEL, "run", SOT_CACHE_DIR=str(folder))
    (folder / "notes.txt").write_text("mine")
    assert ": 0 files" not in sot_command("cache", SOT_CACHE_DIR=str(folder))[1]
    for path in (folder / "notes.txt", next(folder.glob("*.sot-kernel"))):
        os.utime(path, (0, time.time() - 3 * 24 * 3600))
    assert "removed 0 files" in sot_command("cache", "prune")[1]
    assert "removed 1 files" in sot_command("cache", "prune", "--days", "2")[1]
    assert sot_command("cache", "clear")[0] == 0
    assert ": 0 files" in sot_command("cache")[1]
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("argv", "environment", "complaint"),
    [
        (["run", "missing.py"], {}, "cannot open 'missing.py'"),
        (["run", "."], {}, "cannot open '.'"),
        (["run"], {}, "SCRIPT"),
        (["explian", "x.py"], {}, "invalid choice"),
        (["explain", "--html", "no/such/page.html", "x.py"], {}, "cannot write the page"),
        (["explain", "--html", "model.py", "argument"], {}, "would overwrite 'model.py'"),
        (["cache", "prune", "--days", "nan"], {}, "--days"),
        (["config"], {"SOT_BACKEND": "fast"}, "SOT_BACKEND"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(sot_command, argv, environment, complaint):
    status, _, errors = sot_command(*argv, **environment)
    assert status == 2 and complaint in errors and "Traceback" not in errors


@pytest.mark.parametrize(("option", "start"), [("--help", "usage: sot"), ("--version", "sot ")])
def test_help_and_version(sot_command, option, start):
    status, output, _ = sot_command(option)
    assert status == 0 and output.startswith(start)


SERVER = """\
from concurrent.futures import ThreadPoolExecutor

def doubled(x):
    return x * 2

def handle():
    import paddle
    return doubled(paddle.ones([1])).item()

with ThreadPoolExecutor(1) as pool:
    print(pool.submit(handle).result())
"""


@pytest.mark.parametrize("start", ["import paddle\n", ""])
def test_run_reaches_worker_threads(run, start):
    served = run(start + SERVER, "run", SOT_COLLECT_INFO="compile_count", SOT_SERIALIZE_INFO="1")
    assert (served.stdout, json.loads(served.stderr)["compile_count"]) == ("2.0\n", {"doubled": 1})
