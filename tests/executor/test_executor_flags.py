"""Paddle's flags, switched after a function has been compiled."""

import contextlib

import paddle
import paddle.nn.functional as F
import pytest

import sot
from sot_executor.paddle_abi import flags


@contextlib.contextmanager
def flag(name, value):
    before = paddle.get_flags(f"FLAGS_{name}")
    paddle.set_flags({f"FLAGS_{name}": value})
    try:
        yield
    finally:
        paddle.set_flags(before)


def test_each_flag_has_a_bit_of_its_own(tmp_path):
    values = paddle.base.core.globals()
    assert flags.changed_flags() == 0
    for bit, name in enumerate(flags._NAMES):
        default = values[name]
        values[name] = str(tmp_path) if isinstance(default, str) else type(default)(not default)
        found = flags.changed_flags(), flags._changed_flags()
        values[name] = default
        assert found == (1 << bit, 1 << bit), name


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_nan_raises_where_it_arises_while_paddle_looks_for_one(same_as_eager, fullgraph):
    def scenario(jit):
        count, log = paddle.zeros([1]), []

        @jit
        def step(x):
            count.add_(paddle.ones([1]))
            log.append("before")
            x.log_()  # it has written by the time it raises
            log.append("after")
            return (x * 2).sum()

        results = [step(paddle.full([4], -1.0)) for _ in range(3)]
        with flag("check_nan_inf", True):
            results.append(step(paddle.full([4], 2.0)))
            with pytest.raises(RuntimeError, match="NAN or INF"):
                step(paddle.full([4], -1.0))
        return results, step(paddle.full([4], -1.0)), count, log

    assert same_as_eager(scenario, fullgraph=fullgraph).translations == 1


def test_operator_statistics_count_every_op(same_as_eager):
    def scenario(jit):
        run, x = jit(lambda x: (x.exp() + x).sum()), paddle.ones([4])
        results = [run(x) for _ in range(3)]
        paddle.base.core.clear_low_precision_op_list()
        with flag("low_precision_op_list", 1):
            return results, run(x), paddle.base.core.get_low_precision_op_list()

    same_as_eager(scenario)


@pytest.mark.parametrize("order", [(True, False, True), (False, True, False)])
def test_views_are_copies_while_strides_are_off(same_as_eager, order):
    def function(x):
        y = x * 2
        y.transpose([1, 0]).scale_(3.0)
        return y + 1

    def scenario(jit):
        run, results = jit(function), []
        for has_strides in order:
            with flag("use_stride_kernel", has_strides):
                results += [run(paddle.ones([2, 3])) for _ in range(3)]
        assert not paddle.equal_all(results[0], results[3])
        return results

    same_as_eager(scenario)


@pytest.mark.parametrize(
    "name",
    ["use_onednn", pytest.param("use_accuracy_compatible_kernel", marks=pytest.mark.needs_paddle_3_3("lacks it"))],
)
def test_other_kernels_are_paddles_own(name):
    def function(x):
        return F.softmax(F.gelu(x @ x) * 2)

    run, x = sot.symbolic_translate(function), paddle.randn([16, 16])
    for _ in range(3):
        run(x)
    before = sot.stats().native_runs
    with flag(name, True):
        assert all((run(x).numpy() == function(x).numpy()).all() for _ in range(3))
    assert sot.stats().native_runs == before > 0
    run(x)
    assert (sot.stats().native_runs, sot.stats().translations) == (before + 1, 2)
