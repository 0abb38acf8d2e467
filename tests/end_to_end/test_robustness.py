import cProfile
import gc
import io
import multiprocessing
import pdb
import pstats
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from paddle import nn

import sot
from sot_executor.capture.vm import machine
from sot_executor.translation.translator import cache


def model():
    net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))
    net.eval()
    return net


def test_eight_threads_share_one_model():
    net = model()
    fast, start = sot.symbolic_translate(net), threading.Barrier(8)

    def work(index):
        start.wait(60)
        with paddle.no_grad():
            inputs = [paddle.full([1 + (index + step) % 5, 8], step / 50) for step in range(100)]
            return all(paddle.allclose(fast(x), net(x), atol=1e-5) for x in inputs)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert sot.stats().internal_errors == 0 and sot.stats().cache_hits > 700


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_uses_the_cache_and_adds_to_it():
    net = model()
    fast = paddle.no_grad()(sot.symbolic_translate(net))

    def agrees(rows):
        x = paddle.rand([rows, 8])
        return all(paddle.allclose(fast(x), net(x), atol=1e-5) for _ in range(3))

    assert agrees(2)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not (agrees(2) and agrees(3))))
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("delay", [0.001, 0.004, 0.02, 0.05])
def test_ctrl_c_during_translation_leaves_the_process_usable(delay):
    def f(x, count):
        with paddle.no_grad():
            for _ in range(count):
                x = x + 1
        return x

    fast = sot.symbolic_translate(f)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            # Again later, since CPython drops an interrupt that lands in a callback of the garbage collector.
            signal.setitimer(signal.ITIMER_REAL, delay, 5)
            fast(paddle.zeros([1]), 10**9)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert paddle.is_grad_enabled()
    assert [fast(paddle.zeros([1]), 3).item() for _ in range(2)] == [3, 3]


def test_the_cache_keeps_no_argument_layer_or_class_alive_and_drops_their_entries():
    def f(layer, x, options):
        return layer(x).sum().item() * options.scale

    def trial():
        class Local(nn.Linear):
            def forward(self, x):
                return super().forward(x) * 2

        class Options:
            __slots__ = ("__weakref__", "scale")

        layer, x, options = Local(2, 2), paddle.ones([2]), Options()
        options.scale = 2
        for _ in range(3):
            sot.symbolic_translate(f)(layer, x, options)
            sot.symbolic_translate(layer)(x)
        return [weakref.ref(obj) for obj in (Local, Options, layer, layer.weight, x, options)]

    references = trial()
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
    assert len(cache.table(f.__code__)) == 0


def test_the_first_call_frees_its_arguments_and_temporaries_without_the_collector():
    references = []

    def f(x):
        y = x + 1
        references.append(weakref.ref(y))
        return y * 2 if y.sum() > 0 else y

    gc.disable()
    try:
        x = paddle.ones([2])
        result = sot.symbolic_translate(f)(x)
        references += [weakref.ref(x), weakref.ref(result)]
        del x, result
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_memory_is_flat_over_200_000_calls():
    state = {"calls": 0}

    @sot.symbolic_translate
    def f(x, rate):
        state["calls"] += 1
        y = x * rate + 1
        sot.psdb.breakgraph()
        return [y - 1]

    def blocks_after(calls):
        x = paddle.ones([8])
        for step in range(calls):
            f(x, step / 7)
        gc.collect()
        return sys.getallocatedblocks()

    settled = blocks_after(1000)
    assert blocks_after(200_000) - settled < 200
    assert state["calls"] == 201_000 and sot.stats().translations <= 4


def test_translation_needs_memory_in_proportion_to_the_model():
    def peak(layers):
        net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        tracemalloc.start()
        try:
            sot.symbolic_translate(net, fullgraph=True)(paddle.ones([2]))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(200) < 12 * peak(20)


def spin(x):
    total = 0
    for step in range(100):
        x = x + 1
        for _ in range(50):
            total += step
    return x + 1, total


def unrolled(x):
    for _ in range(3000):
        x = x + 1
    return x, 0


def deep(x, depth=250):
    return deep(x + 1, depth - 1) if depth else (x, 0)


@pytest.mark.parametrize(
    ("function", "limit", "complaint"),
    [
        (spin, ("MAX_INSTRUCTIONS", 20_000), "instructions"),
        (unrolled, ("MAX_OPS", 500), "ops"),
        (deep, None, "nested calls"),
    ],
)
def test_past_a_limit_the_code_runs_eagerly_after_one_warning(monkeypatch, function, limit, complaint):
    if limit:
        monkeypatch.setattr(machine, *limit)
    fast, expected = sot.symbolic_translate(function), str(function(paddle.zeros([1])))
    with pytest.warns(sot.TranslationWarning, match=f"limit of .* {complaint}") as caught:
        assert [str(fast(paddle.zeros([1]))) for _ in range(2)] == [expected] * 2
    assert (len(caught), caught[0].filename, sot.stats().translations) == (1, __file__, 1)


def branching(x):
    return x * 2 if x.sum() > 0 else x


def caller():
    results = [sot.symbolic_translate(branching)(paddle.ones([1])).item() for _ in range(3)]
    return sum(results)


def test_cprofile_keeps_working():
    profile = cProfile.Profile()
    assert profile.runcall(caller) == 6
    calls = {name: entry[0] for (_, _, name), entry in pstats.Stats(profile).stats.items()}
    assert calls["caller"] == 1 and calls["symbolic_translate"] == 3


def test_pdb_steps_over_a_translated_call():
    output = io.StringIO()
    script = io.StringIO(f"until {caller.__code__.co_firstlineno + 2}\np results\ncontinue\n")
    previous = sys.gettrace()
    try:
        assert pdb.Pdb(stdin=script, stdout=output, nosigint=True, readrc=False).runcall(caller) == 6
    finally:
        sys.settrace(previous)
    assert "[2.0, 2.0, 2.0]" in output.getvalue()


def test_coverage_measures_the_calling_code(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import paddle, sot\n"
        "fast = sot.symbolic_translate(lambda x: x + 1 if x.sum() > 0 else print(x.shape))\n"
        "for sign in (1, -1, 1, -1):\n"
        "    fast(paddle.ones([1]) * sign)\n"
        "assert sot.stats().internal_errors == 0\n"
    )
    coverage = [sys.executable, "-m", "coverage"]
    subprocess.run(
        [*coverage, "run", "--branch", "--source=.", script.name], cwd=tmp_path, check=True, capture_output=True
    )
    assert subprocess.check_output([*coverage, "report", "--format=total"], cwd=tmp_path, text=True).strip() == "100"
