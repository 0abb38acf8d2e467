import sys
import traceback
import warnings

import paddle
import pytest

import sot
from sot import psdb
from sot_executor.capture.bytecode.program import Op
from sot_executor.capture.vm import handlers, machine


def signs():
    return [paddle.full([2], value) for value in (1.0, -1.0, 2.0)]


@pytest.mark.parametrize("depth", [0, 1, 30])
def test_one_break_gives_two_graphs_whatever_the_depth(same_as_eager, depth):
    def descend(x, n):
        if n:
            return descend(x + 1, n - 1) * 2
        y = x * 3
        psdb.breakgraph()
        return y - 1

    stats = same_as_eager(lambda jit: [jit(descend)(x, depth) for x in signs()])
    assert (stats.graphs, stats.graph_breaks, stats.fallbacks) == (2, 1, 0)


def test_a_break_in_a_loop_over_layers_keeps_the_rest_in_one_graph(same_as_eager):
    def scenario(jit):
        layers = paddle.nn.LayerList(paddle.nn.Linear(2, 2) for _ in range(40))

        def f(x):
            for index, layer in enumerate(layers):
                x = layer(x)
                if index == 2:
                    psdb.breakgraph()
            return x

        return [jit(f)(x) for x in signs()]

    assert same_as_eager(scenario).graph_breaks == 1


def test_capture_goes_on_after_a_break_inside_a_handler(same_as_eager):
    def f(x):
        try:
            raise KeyError("first")
        except KeyError:
            y = x * 2
            psdb.breakgraph()
            seen = repr(sys.exception())
        return y + 1, seen, sys.exception()

    stats = same_as_eager(lambda jit: [jit(f)(x) for x in signs()])
    assert (stats.graphs, stats.fallbacks) == (2, 0)


def test_an_error_from_a_step_reaches_a_callers_handler(same_as_eager):
    def inner(x):
        return int(str(x.sum().item()))

    def f(x):
        try:
            return inner(x + 1)
        except ValueError as error:
            return x * 2, [frame.name for frame in traceback.extract_tb(error.__traceback__)]

    same_as_eager(lambda jit: [jit(f)(x) for x in signs()])


def test_a_step_sees_its_callers(same_as_eager):
    def inner(x):
        return x + 1, [(frame.name, frame.lineno) for frame in traceback.extract_stack(limit=2)]

    def outer(x):
        return inner(x * 2)

    same_as_eager(lambda jit: [jit(outer)(x) for x in signs()])


def test_a_fallback_leaves_only_its_own_frame_to_the_interpreter():
    def inner(x):
        before = psdb.in_sot()
        psdb.fallback()
        return x + 1, before, psdb.in_sot()

    @sot.symbolic_translate
    def outer(x):
        y, before, after = inner(x * 2)
        return (y * 3).tolist(), before, after, psdb.in_sot()

    assert [outer(paddle.ones([1])) for _ in range(2)] == [([9], True, False, True)] * 2
    assert sot.stats().fallbacks == 1


def test_an_abandoned_generator_cleans_up_at_once(same_as_eager):
    def frozen(x):
        with paddle.no_grad():
            yield x * 2
            yield x * 3

    def f(x):
        x.stop_gradient = False
        for y in frozen(x):
            break
        return y, x * 2

    same_as_eager(lambda jit: [jit(f)(x) for x in signs()])


def test_fullgraph_names_the_file_the_line_and_the_reason_and_cleans_up():
    log = []

    @sot.symbolic_translate(fullgraph=True)
    def f(x):
        try:
            with paddle.no_grad():
                return bool(x.sum())
        except Exception:
            log.append("caught")
        finally:
            log.append("finally")

    line = f.__wrapped__.__code__.co_firstlineno + 4
    for _ in range(2):
        with pytest.raises(sot.GraphBreakError, match=f"{__file__}:{line}: .* data in a tensor"):
            f(paddle.ones([1]))
    assert log == ["finally"] * 2


def test_fullgraph_lets_the_users_errors_through():
    f = sot.symbolic_translate(lambda x, y: x @ y, fullgraph=True)
    for _ in range(3):
        with pytest.raises(ValueError):
            f(paddle.ones([2, 3]), paddle.ones([2, 3]))


def test_strict_mode_allows_breaks_and_forbids_fallbacks():
    with sot.override(strict_mode=True):
        assert sot.symbolic_translate(lambda x: (x + 1).item())(paddle.ones([1])) == 2
        with pytest.raises(sot.GraphBreakError, match="fallback"):
            sot.symbolic_translate(lambda: psdb.fallback())()


@pytest.mark.parametrize(
    ("check", "allowed", "forbidden"),
    [
        (psdb.check_no_breakgraph, psdb.fallback, psdb.breakgraph),
        (psdb.check_no_fallback, psdb.breakgraph, psdb.fallback),
    ],
)
def test_psdb_checks_cover_a_function_and_its_callees(check, allowed, forbidden):
    space = {}
    exec("def checked(probe):\n    return (lambda: probe())()", space)
    f = sot.symbolic_translate(lambda probe: space["checked"](probe))
    check(space["checked"])
    f(allowed)
    with pytest.raises(sot.GraphBreakError):
        f(forbidden)


def test_psdb_print_and_assert_do_not_break(capsys):
    @sot.symbolic_translate(fullgraph=True)
    def f(x, wanted):
        psdb.print("rank", x.ndim, sep="=")
        psdb.assert_true(x.ndim == wanted)

    for _ in range(2):
        f(paddle.ones([1]), 1)
    assert capsys.readouterr().out == "rank=1\n" * 2
    with pytest.raises(AssertionError):
        f(paddle.ones([1]), 2)


def program(x, log):
    with paddle.no_grad():
        for step in range(3):
            try:
                log.append(x.scale_(2.0).sum() + step)
                log[step] = {"a": 1}["b" if step == 1 else "a"]
            except KeyError:
                log.append("missing")
    return [x + n for n in (1, 2)]


def interrupt_at(monkeypatch, count, error):
    """Make the executor itself raise `error` at its `count`-th call."""
    real, remaining = machine.call, [count]

    def call(*args):
        remaining[0] -= 1
        if not remaining[0]:
            raise error
        return real(*args)

    monkeypatch.setattr(machine, "call", call)
    return remaining


def test_an_internal_error_anywhere_still_gives_eagers_answer(monkeypatch):
    def observe(function):
        x, log = paddle.ones([2]), []
        return str((function(x, log), x, log))

    expected = observe(program)
    for count in range(1, 10_000, 5):
        sot.reset()
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            remaining = interrupt_at(patch, count, ZeroDivisionError("ours"))
            assert [observe(sot.symbolic_translate(program)) for _ in range(2)] == [expected] * 2
        if remaining[0] > 0:
            break
        assert (len(caught), sot.stats().internal_errors) == (1, 1)
    assert 50 < count < 9_000


def test_an_internal_error_raises_in_strict_mode(monkeypatch):
    monkeypatch.setitem(handlers.HANDLERS, Op.BRANCH, lambda *args: 1 / 0)
    with sot.override(strict_mode=True), pytest.raises(sot.InternalError) as caught:
        sot.symbolic_translate(program)(paddle.ones([2]), [])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("count", [1, 45, 60, 90])
def test_an_interrupt_unwinds_the_users_frames_and_caches_nothing(monkeypatch, count):
    fast = sot.symbolic_translate(program)
    interrupt_at(monkeypatch, count, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        fast(paddle.ones([2]), [])
    assert paddle.is_grad_enabled()
    assert fast(paddle.ones([2]), [])[0].tolist() == [9, 9]
    assert (sot.stats().graphs, sot.stats().internal_errors) == (1, 0)


def test_a_cache_keyed_by_pairs_of_tensors_needs_no_break(same_as_eager):
    def f(cache, x, y):
        for key in ((x, y), (x + 1, y), (x, y)):
            if key not in cache:
                cache[key] = key[0] * key[1]
        return cache[x, y], len(cache)

    def scenario(jit):
        x, y, shared = paddle.rand([2]), paddle.rand([2]), {}
        return [
            jit(f)(cache, *pair) for cache, pair in [({}, (x, y)), (shared, (y, x)), (shared, (x, y)), (shared, (y, x))]
        ]

    same_as_eager(scenario)
    assert sot.explain(lambda cache, x, y: (x, y) in cache or (x + 1, y) in cache)({}, *signs()[:2]).breaks == []
