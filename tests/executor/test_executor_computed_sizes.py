"""A size that ops compute from other sizes stays symbolic."""

import paddle
import pytest

import sot


def _largest(x):
    return (paddle.arange(x.shape[0] * 3) % (x.shape[0] + 1)).max() + 1


SYMBOLIC = {
    "the end of a range": lambda x: paddle.arange(_largest(x)) + x.sum(),
    "the end of a range of floats": lambda x: paddle.arange(_largest(x), dtype="float32") + x.sum(),
    "a number for Python": lambda x: x.tile([int(_largest(x)) // 2, 1]),
    "an item": lambda x: x * _largest(x).item(),
    "a shape": lambda x: paddle.ones([_largest(x), 2]) * x[0],
    "the end of a slice": lambda x: x[: _largest(x) - 2],
}


def _overwritten(x):
    positions = paddle.arange(x.shape[0])
    count = positions.sum()
    positions.add_(paddle.ones([1], "int64"))
    return paddle.arange(count) + positions.sum()


OTHERS = {
    "a fraction": lambda x: paddle.arange(_largest(x).astype("float32") / 2, dtype="float32"),
    "the shape of an input": lambda x: paddle.arange(paddle.ones_like(x, "int64").sum()),
    "an operand that is written later": _overwritten,
}


def _on_many_sizes(function):
    return lambda jit: [jit(function)(paddle.rand([rows, 2])) for rows in (3, 5, 4, 7, 6, 5, 9)]


@pytest.mark.parametrize("function", SYMBOLIC.values(), ids=SYMBOLIC)
def test_one_translation_serves_all_sizes(same_as_eager, function):
    counters = same_as_eager(_on_many_sizes(function))
    assert (counters.translations, counters.graph_breaks) == (2, 0)


@pytest.mark.parametrize("function", OTHERS.values(), ids=OTHERS)
def test_what_cannot_stay_symbolic(same_as_eager, function):
    same_as_eager(_on_many_sizes(function))


def test_ops_that_fail_for_a_later_size_raise_in_the_program():
    def f(x):
        return x * int((paddle.arange(12) // (x.shape[0] - 6)).max())

    fast = sot.symbolic_translate(f)
    for rows in (7, 8, 9):
        assert fast(x := paddle.rand([rows])).tolist() == f(x).tolist()
    with pytest.raises(Exception, match="division by zero") as raised:
        fast(paddle.rand([6]))
    assert raised.traceback[-1].name == "f"


def test_an_assignment_through_a_mask_and_an_int_keeps_its_sizes_symbolic(same_as_eager):
    def f(x):
        table = paddle.zeros([2, 3, x.shape[0]])
        table[..., 1, x[:, 0] > -1] = x.t()
        return table

    assert same_as_eager(_on_many_sizes(f)).translations == 2


RANGES = [
    ((5,), {}),
    ((2, 9, 3), {}),
    ((), {"start": 4}),
    ((9, 2, -2, "int32"), {}),
    ((3,), {"end": 8, "dtype": paddle.float64}),
    ((4, 4), {}),
    ((1 << 40, (1 << 40) + 2), {}),
    ((True, 3), {}),
    ((0, 1, 0.25), {}),
    ((3,), {"requires_grad": True, "dtype": "float32"}),
    ((0, 3, 0), {}),
    ((3,), {"start": 1}),
    ((1 << 70,), {}),
    ((3,), {"dtype": "no such type"}),
]


@pytest.mark.parametrize(("args", "kwargs"), RANGES)
def test_ranges(same_as_eager, args, kwargs):
    def scenario(jit):
        try:
            return [jit(lambda: paddle.arange(*args, **kwargs))() for _ in range(2)]
        except Exception as error:
            return type(error).__name__

    same_as_eager(scenario)
