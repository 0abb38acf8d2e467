"""The table of ops: binding arguments to names, and the families that it shares with the native backend."""

import inspect
import pkgutil
import runpy
import warnings
from unittest import mock

import paddle
import pytest

import sot
from sot_executor import ops
from sot_executor.backends.native import rules
from sot_executor.backends.native.rules.registry import DERIVATIVES, RULES
from sot_executor.ops import OPS
from sot_executor.ops.signatures import Signature

MADE_BY_THE_BACKEND = {"dropout_by_mask", "multinomial_by_draws", "rnn_by_mask"}


def families(package, table):
    """The names that each module of a package adds to a table."""
    found = {}
    for module in pkgutil.iter_modules(package.__path__):
        with mock.patch.dict(table, clear=True), mock.patch.dict(DERIVATIVES, clear=True):
            with warnings.catch_warnings(action="ignore"):  # that the module has been imported before
                runpy.run_module(f"{package.__name__}.{module.name}")
            found |= dict.fromkeys(table, module.name)
    return found


def test_an_op_and_its_lowering_are_in_files_of_the_same_name():
    defined, lowered = families(ops, OPS), families(rules, RULES)
    assert lowered.keys() == RULES.keys() and defined.keys() == OPS.keys()
    assert {op: family for op, family in lowered.items() if defined.get(op) != family}.keys() == MADE_BY_THE_BACKEND


def test_rules_and_formulas_have_the_parameters_of_their_op():
    formulas = [(op, row.formula, 3) for op, row in DERIVATIVES.items() if row.formula]
    for op, rule, skipped in [*((op, rule, 1) for op, rule in RULES.items()), *formulas]:
        if op not in MADE_BY_THE_BACKEND:
            arguments = dict.fromkeys(OPS[op].signature_for(()).parameters)
            assert inspect.signature(rule.function).bind(*[None] * skipped, **arguments), op


def test_shape_rules_and_traits_ask_only_for_parameters_of_their_op():
    for name, op in OPS.items():
        known = {*op.signature_for(()).parameters, "rest"}
        assert {*op.checks.split(), *op.data.split()} <= known, name
        assert callable(op.writes) or set(op.writes.split()) <= known, name
        leading = {"shape": 1, "clamped": 1, "elements": 2}
        for trait in set(op.__slots__) - {"signature", "accepts"}:
            if callable(function := getattr(op, trait)):
                asked = [*inspect.signature(function).parameters.values()][leading.get(trait, 0) :]
                needed = {each.name for each in asked if each.default is each.empty and each.kind != each.VAR_KEYWORD}
                assert needed <= known, (name, trait)


@pytest.mark.parametrize(
    ("args", "kwargs", "bound"),
    [
        ((1,), {}, {"x": 1, "axis": None, "keepdim": False}),
        ((), {"keepdim": True, "input": 1, "dim": 2}, {"keepdim": True, "x": 1, "axis": 2}),
        ((1, 2, True, "a name"), {"out": None}, {"x": 1, "axis": 2, "keepdim": True}),
        ((1, 2, True, 4), {"name": None, "out": 5}, {"x": 1, "axis": 2, "keepdim": True, "rest": (4,), "out": 5}),
        ((1, 2), {"dim": 2}, None),
        ((), {"axis": 2}, None),
    ],
)
def test_binding(args, kwargs, bound):
    found = Signature.parse("x; axis=None keepdim=False").bind(args, kwargs)
    assert found == bound and list(found or ()) == list(bound or ())


def test_a_node_has_both_the_call_and_its_arguments_by_name():
    (graph,) = sot.explain(lambda x: paddle.amax(input=x, dim=1, name="top"))(paddle.ones([2, 3])).graphs
    (node,) = graph.nodes
    assert node.args == () and node.kwargs == {"input": graph.inputs[0], "dim": 1, "name": "top"}
    assert node.arguments == {"x": graph.inputs[0], "axis": 1, "keepdim": False}


def test_any_spelling_of_a_call_is_eagers(same_as_eager):
    def function(a, b):
        return [
            paddle.matmul(y=a, x=b) * 2,
            paddle.bmm(mat2=a[None], input=b[None]) * 2,
            paddle.sum(a, 0, True) * 2,
            paddle.sum(a, 0, "float64", True) * 2,
            paddle.argmax(a, 1, True, "int32") * 2,
            paddle.roll(a, dims=1, shifts=1) * 2,
            paddle._C_ops.mean(a, [0], False, keepdim=True),  # Paddle ignores the keyword, and the call does not bind
        ]

    def scenario(jit):
        pairs = [(paddle.randn([size, size + 1]), paddle.randn([size + 2, size])) for size in (2, 2, 3, 4)]
        return [*map(jit(function), *zip(*pairs))]

    same_as_eager(scenario)


@pytest.mark.parametrize("backend", ["replay", "native"])
@pytest.mark.parametrize("made_in_the_graph", [False, True])
def test_each_read_of_a_gradient_is_an_object_of_its_own(same_as_eager, backend, made_in_the_graph):
    def scenario(jit):
        weight, seen = paddle.to_tensor([1.0, 2.0], stop_gradient=False), []

        @jit
        def step():
            if made_in_the_graph:
                (weight * weight).sum().backward()
            first, second = weight.grad, weight.grad
            with paddle.no_grad():
                scaled = second.scale_(2.0)
            return first, second, first is second, scaled is second, first + weight.grad

        for _ in range(3):
            if not made_in_the_graph:
                (weight * weight).sum().backward()
            first, second, *rest = step()
            seen += [first is second, first.stop_gradient, second.stop_gradient, second.clone(), *rest]
            second.stop_gradient = True
            seen += [first.stop_gradient, weight.grad.stop_gradient, first._is_shared_buffer_with(second)]
            weight.clear_gradient(False)
        return seen

    same_as_eager(scenario, backend=backend, fullgraph=True)
