import paddle
import pytest

import sot
from sot_executor.base.script import Script
from sot_executor.graph import FunctionGraph, Node, Poly, Symbol, Var, verify
from sot_executor.graph.verifier import MalformedGraphError


def capture(function, *args, **options):
    graphs = []
    sot.symbolic_translate(function, backend=lambda graph, _: graphs.append(graph) or graph, **options)(*args)
    return graphs


def test_a_graph_prints_one_line_for_each_op():
    [graph] = capture(lambda x, y: paddle.nn.functional.relu(x[:, 1:] * 2) + y, paddle.ones([2, 3]), paddle.ones([2]))
    assert str(graph).splitlines() == [
        "graph0(t0: float32[2, 3], t4: float32[2]):",
        "    t1: float32[2, 2] = Tensor._getitem_dygraph(t0, (:, 1:))",
        "    t2: float32[2, 2] = Tensor.__mul__(t1, 2)",
        "    t3: float32[2, 2] = relu(t2)",
        "    t5: float32[2, 2] = Tensor.__add__(t3, t4)",
        "    return (t5,)",
    ]


def test_symbolic_sizes_are_inputs_and_appear_in_shapes():
    [graph] = capture(lambda x: paddle.concat([x, x]), paddle.ones([3]), dynamic=True)
    assert str(graph).splitlines()[0] == "graph0(t0: float32[s0], s0: int):"
    assert str(graph.outputs[0].shape[0]) == "2*s0"
    assert graph(paddle.ones([5]), 5)[0].shape == [10]


def test_each_node_knows_the_users_line():
    def f(x):
        y = x + 1
        return paddle.nn.functional.relu(y)

    [graph] = capture(f, paddle.ones([2]))
    first = f.__code__.co_firstlineno
    assert [(n.location.filename, n.location.lineno) for n in graph.nodes] == [
        (__file__, first + 1),
        (__file__, first + 2),
    ]


def _negation(argument, result):
    return Node("neg", paddle.neg, (argument,), result=result)


X, Y = Var("x", "float32", (2,)), Var("y", "float32", (2,))
SIZED = Var("z", "float32", (Poly.of(Symbol("n", 2)),))


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [
        (FunctionGraph([], [_negation(X, Y)], [Y]), "neg uses x"),
        (FunctionGraph([X], [], [Y]), "the return uses y"),
        (FunctionGraph([X], [_negation(X, Var("x", "float32", (2,)))], []), "x is defined twice"),
        (FunctionGraph([SIZED], [], []), "the shape of z uses n"),
        (FunctionGraph([X, Y], [Node("neg", paddle.neg, (X,), writes=(Y,))], []), "changes y"),
        (FunctionGraph([X], [Node("neg", paddle.neg, (X,), renames={X: Y})], [X]), "the return uses x"),
    ],
)
def test_the_verifier_names_what_is_wrong(graph, complaint):
    with pytest.raises(MalformedGraphError, match=complaint):
        verify(graph)


@pytest.mark.parametrize("text", ["a b", "class", "x=1) or print(", "\n", "é", "'", "__debug__"])
def test_users_text_stays_text_in_generated_code(text):
    script = Script("generated")
    script.line(f"return {script.call(script.constant(dict, text), [], {text: script.constant(text, text)})}")
    assert script.compile([])() == {text: text}


def test_hostile_names_survive_translation(same_as_eager):
    class Box:
        pass

    def scenario(jit):
        def f(x, box, name, **named):
            setattr(box, name, x + 1)
            return {name: name}, (lambda **kwargs: str(x.sum().item()) and kwargs)(**named)

        box, name = Box(), "'); raise SystemExit #\n"
        return [jit(f)(paddle.ones([2]), box, name, **{name: 1}) for _ in range(2)], vars(box)

    same_as_eager(scenario)
