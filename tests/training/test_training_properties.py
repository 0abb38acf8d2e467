"""Random differentiable graphs, with outputs that feed one another, against eager."""

import paddle
import paddle.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st


def without_gradient(a, b):
    with paddle.no_grad():
        return a * b


OPS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / (b * b + 1),
    "maximum": paddle.maximum,
    "matmul": lambda a, b: paddle.matmul(a, b, transpose_y=True) / 4,
    "tanh": lambda a, b: paddle.tanh(a),
    "relu": lambda a, b: F.relu(a),
    "softmax": lambda a, b: F.softmax(a, 0),
    "layer_norm": lambda a, b: F.layer_norm(a, [4], b[0], b[1], 1e-3),
    "centre": lambda a, b: a - b.mean(1, keepdim=True),
    "where": lambda a, b: paddle.where(a > 0.25, a, b),
    "transpose": lambda a, b: a.T,
    "reshape": lambda a, b: a.reshape([2, 8]).reshape([4, 4]),
    "shuffle": lambda a, b: paddle.concat([a[2:], b[::2]]),
    "clone": lambda a, b: a.clone(),
    "detach": lambda a, b: a.detach(),
    "no_grad": without_gradient,
    "in place": lambda a, b: (a + 1).add_(b),
    "without a rule": lambda a, b: paddle.atan(a),
}
places = st.integers(0, 5)  # counted back from the newest tensor
nodes = st.lists(st.tuples(st.sampled_from(list(OPS)), places, places), min_size=3, max_size=12)


@settings(max_examples=30)
@example([("transpose", 0, 0), ("add", 0, 0), ("multiply", 0, 1), ("tanh", 0, 0)], [2], [False, False])
@given(nodes, st.lists(places, max_size=3), st.lists(st.booleans(), min_size=2, max_size=2))
def test_random_graph(trained, program, picks, frozen):
    def function(*inputs):
        tensors = list(inputs)
        for name, first, second in program:
            tensors.append(OPS[name](tensors[~first % len(tensors)], tensors[~second % len(tensors)]))
        return [tensors[~place % len(tensors)] for place in (0, *picks)]

    def scenario(f):
        inputs = [paddle.randn([4, 4], "float64") for _ in range(3)]
        for x, flag in zip(inputs, [False, *frozen]):
            x.stop_gradient = flag
        outputs = f(*inputs)
        varying = list({id(x): x for x in (*inputs, *outputs) if not x.stop_gradient}.values())
        seen = [outputs]
        for output in (x for x in outputs if not x.stop_gradient):
            loss = (output * paddle.randn([4, 4], "float64")).sum()
            seen.append(paddle.grad(loss, varying, retain_graph=True, allow_unused=True))
            loss.backward(retain_graph=True)
            seen.append([None if x.grad is None else x.grad.clone() for x in inputs])
        return seen

    trained(function).agrees(scenario, rtol=1e-8, atol=1e-9, compiled=False)
