"""What `sot.explain` and `sot check --freeze` say."""

import json
import re

import numpy as np
import paddle
from paddle import nn

import sot
from sot_executor.tools.drift import Drift, Movement


def perceptron():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(), nn.Linear(64, 4))


def test_explain_lists_each_weight_and_why_it_kept_more_bits():
    frozen = sot.freeze(perceptron(), precision="int8")
    report = sot.explain(lambda x: frozen(x) + 1)(paddle.ones([2, 64]))
    stored = json.loads(json.dumps(report.as_dict()))
    rows = {row.pop("name"): row for row in stored["weights"]}
    assert stored["format"] == 1 and rows["0.weight"]["precision"] == "int8" and rows["0.weight"]["why"] is None
    assert 64 * 64 <= rows["0.weight"]["bytes"] < 64 * 80
    assert rows["3.weight"] == {
        "shape": [64, 4],
        "precision": "float32",
        "bytes": 1024,
        "why": "it is too small to gain",
    }
    assert (
        re.search(r"1,024 +float32 +3\.weight +\[64, 4\] +it is too small", str(report)) and "3.weight" in report.html()
    )


def test_the_layers_of_a_long_stack_share_a_row():
    frozen = sot.freeze(nn.Sequential(*(nn.Linear(2, 2) for _ in range(30))))
    assert "*.weight x30" in str(sot.explain(frozen, backend="replay")(paddle.ones([2])))


def test_check_measures_the_drift_and_leaves_the_program_alone():
    def program():
        paddle.seed(1)
        model, x = perceptron(), paddle.randn([5, 64])
        results = [model(x)]
        model.eval()
        results.append(model(x))
        model[0].weight.set_value(-model[0].weight)  # a stale copy would now be far off
        return [y.numpy().tobytes() for y in (*results, sot.symbolic_translate(model)(x), paddle.rand([1]))]

    with (drift := Drift("int8")).watching():
        watched = program()
    assert watched == program() and not drift.has_failed
    assert 1e-4 < drift.comparisons["Sequential"].outputs[0].error < 0.03
    assert re.fullmatch(r"Sequential frozen at int8, in 2 calls:\n  output 0: moved by .* of 10 rows", str(drift))


def test_check_says_why_a_layer_was_not_compared():
    model = nn.Linear(2, 2)
    model.bias.set_value(np.array([0, np.inf], "float32"))
    model.eval()
    with (drift := Drift("int8")).watching():
        model(paddle.ones([2]))
    assert drift.has_failed and "bias cannot be frozen" in str(drift)


def test_a_movement_counts_rows_and_passes_over_masks():
    movement = Movement()
    movement.add(np.array([[3, 4, -np.inf], [0, 0, 0]]), np.array([[4, 3, -np.inf], [0, 0, 0]]))
    assert str(movement) == "moved by at most 28%, least cosine 0.96000, same argmax in 1 of 2 rows"
    movement.add(np.ones(2), np.array([1, np.nan]))
    assert movement.error > 1
