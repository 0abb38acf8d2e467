import dataclasses

import paddle
import pytest

import sot
from sot_executor.capture.models import tensors
from sot_executor.capture.recording import recorder as recording
from sot_executor.ops import OPS


def marked():
    return sot.SotExtraInfo(need_breakgraph=True).attach(RuntimeError("not this one"))


def raise_marked(*args, **kwargs):
    raise marked()


def test_the_mark_is_stored_where_paddle_stores_it():
    error = marked()
    assert vars(error)["__SOT_EXTRA_INFO__"].need_breakgraph is True
    assert sot.SotExtraInfo.from_exception(error).need_breakgraph is True
    assert sot.SotExtraInfo.default().need_breakgraph is False


def test_an_unmarked_exception_can_be_marked_through_its_default():
    error = ValueError()
    assert sot.SotExtraInfo.from_exception(error).need_breakgraph is False
    sot.SotExtraInfo.from_exception(error).set_need_breakgraph(True)
    assert sot.SotExtraInfo.from_exception(error).need_breakgraph is True


def test_paddles_own_mark_counts():
    from paddle.jit.sot.utils.exceptions import SotExtraInfo

    error = ValueError()
    SotExtraInfo(need_breakgraph=True).attach(error)
    assert sot.SotExtraInfo.from_exception(error).need_breakgraph is True


def scenario(jit):
    f = jit(lambda x, counter: paddle.sin(x + counter.add_(paddle.ones([1]))) * 2)
    counter = paddle.zeros([1])
    return [f(paddle.ones([3]), counter) for _ in range(3)], counter


def test_a_mark_while_an_op_is_recorded_breaks_the_graph(same_as_eager, monkeypatch):
    record = recording.record
    monkeypatch.setattr(tensors, "record", lambda t, op, *rest: raise_marked() if op == "sin" else record(t, op, *rest))
    stats = same_as_eager(scenario)
    assert (stats.graphs, stats.graph_breaks, stats.fallbacks) == (2, 1, 0)


@pytest.mark.parametrize("op", ["sin", "add_"])
def test_a_mark_while_an_op_is_given_a_shape_breaks_the_graph_and_the_op_runs_once(same_as_eager, monkeypatch, op):
    def growing(jit):
        f = jit(lambda x: paddle.sin(x.add_(x) + 1) * 2)
        return [(f(x), x) for x in (paddle.ones([3]), paddle.ones([4]))]

    monkeypatch.setitem(OPS, op, dataclasses.replace(OPS[op], shape=raise_marked))
    stats = same_as_eager(growing, dynamic=True)
    assert (stats.graph_breaks, stats.fallbacks) == (1, 0)


@pytest.mark.parametrize("backend", [raise_marked, lambda graph, _: raise_marked])
@pytest.mark.filterwarnings("error")
def test_a_mark_from_a_backend_breaks_the_graph(same_as_eager, backend):
    with sot.override(strict_mode=True):
        assert same_as_eager(scenario, backend=backend).graph_breaks == 1


def test_a_mark_from_a_backend_is_a_break_that_fullgraph_forbids():
    with pytest.raises(sot.GraphBreakError, match="SotExtraInfo"):
        sot.symbolic_translate(lambda x: x + 1, backend=raise_marked, fullgraph=True)(paddle.ones([1]))


@pytest.mark.parametrize("make", [marked, lambda: ValueError("plain")])
def test_the_users_own_exception_reaches_them_unchanged(make):
    @sot.symbolic_translate
    def f(x, error):
        x + 1
        raise error

    for _ in range(3):
        error = make()
        before = dict(vars(error))
        with pytest.raises(type(error)) as caught:
            f(paddle.ones([1]), error)
        assert caught.value is error
        assert vars(error) == before
