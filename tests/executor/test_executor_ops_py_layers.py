"""A `PyLayer` is captured whole, and keeps its own `backward`."""

import paddle
import pytest
from paddle.autograd import PyLayer

import sot


def layer(forward, backward):
    return type(PyLayer)("Custom", (PyLayer,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def leaf(*shape):
    x = paddle.randn(shape)
    x.stop_gradient = False
    return x


def non_differentiable(ctx, x, y):
    mask = (x > 0).astype(x.dtype)
    ctx.mark_non_differentiable(mask)
    return x * y, mask


def not_materialised(ctx, x, y):
    ctx.set_materialize_grads(False)
    return x * 2, y * 2


def not_in_place(ctx, x, y):
    ctx.mark_not_inplace(x)
    return x


def with_objects(ctx, x, y):
    ctx.options, ctx.product = {"scales": [3.0], "rows": x.shape[0]}, x * y
    ctx.scale = lambda grad: grad * ctx.options["scales"][0] * ctx.options["rows"]
    return x + y


def saving(ctx, x, y):
    result = paddle.tanh(x * y)
    ctx.save_for_backward(x, result)
    return result


CUBE = layer(lambda ctx, x: (ctx.save_for_backward(x), x**3)[1], lambda ctx, g: g * 3 * ctx.saved_tensor()[0] ** 2)
LAYERS = {
    "non-differentiable": layer(non_differentiable, lambda ctx, g, *_: (g * 2, g * 3)),
    "not materialised": layer(not_materialised, lambda ctx, g, h: (g, g * (2 if h is None else 3))),
    "identity": layer(lambda ctx, x, y: x, lambda ctx, g: (-g, g)),
    "not in place": layer(not_in_place, lambda ctx, g: (-g, g)),
    "in place": layer(lambda ctx, x, y: x.add_(y), lambda ctx, g: (g * 5, g)),
    "objects on the context": layer(with_objects, lambda ctx, g: (ctx.scale(g), g * ctx.product)),
    "saved result": layer(saving, lambda ctx, g: (g * ctx.saved_tensor()[0], g * ctx.saved_tensor()[1])),
    "list of results": layer(lambda ctx, x, y: [x * 2, y * 2], lambda ctx, g, h: (g + h, g)),
    "one result in a tuple": layer(lambda ctx, x, y: (x * y,), lambda ctx, g: (g, g)),
    "other results": layer(lambda ctx, x, y: (x * y, x.shape[0], {"k": 1}), lambda ctx, g: (g, g)),
}


def differentiate(function, sizes=(2, 2, 3, 4, 5)):
    seen = []
    for size in sizes:
        x, y = leaf(size), leaf(size)
        result = function(x, y)
        (result[0] if isinstance(result, (list, tuple)) else result).sum().backward()
        seen.append((result, x.grad, y.grad))
    return seen


@pytest.mark.parametrize("name", LAYERS)
def test_gradients(same_as_eager, name):
    def scenario(jit):
        return differentiate(jit(lambda x, y: LAYERS[name].apply(x * 1, y * 1)))

    assert same_as_eager(scenario, fullgraph=True).translations == 2


def test_keywords_lists_and_objects_as_arguments(same_as_eager):
    custom = layer(
        lambda ctx, pair, options, *, scale, z: (pair[0] + pair[1] + z) * scale * options["k"],
        lambda ctx, g: ([g, g * 2], g * 3),
    )

    def call(x, y):
        return custom.apply([x, y], {"k": 2}, scale=x.shape[0], z=x * y)

    same_as_eager(lambda jit: differentiate(jit(call)), fullgraph=True)


def test_an_input_that_is_returned_takes_the_layer_as_its_history(same_as_eager):
    def scenario(jit):
        reverse = jit(lambda x, y: LAYERS["identity"].apply(x, y))

        def call(x, y):
            hidden = x * 2
            return hidden, reverse(hidden, y) is hidden

        return differentiate(call)

    same_as_eager(scenario, fullgraph=True)


def test_each_call_has_a_context_of_its_own(same_as_eager):
    def scenario(jit):
        twice = jit(lambda x: CUBE.apply(CUBE.apply(x)))
        inputs = [leaf(2) for _ in range(3)]
        sum(map(twice, inputs)).sum().backward()
        return [x.grad for x in inputs]

    same_as_eager(scenario, fullgraph=True)


def test_a_layer_that_the_call_defines_keeps_that_calls_closure(same_as_eager):
    def call(x, y):
        class Scaled(PyLayer):
            @staticmethod
            def forward(ctx, x):
                return x * 1

            @staticmethod
            def backward(ctx, grad):
                return grad * y.detach()

        return Scaled.apply(x)

    same_as_eager(lambda jit: differentiate(jit(call)))


def test_second_derivatives(same_as_eager):
    def scenario(jit):
        cube, seen = jit(lambda x: CUBE.apply(x).sum()), []
        for x in (leaf(3), leaf(3)):
            (first,) = paddle.grad(cube(x), x, create_graph=True)
            seen.append((first, paddle.grad(first.sum(), x)))
        return seen

    same_as_eager(scenario, fullgraph=True)


def test_without_gradients(same_as_eager):
    def scenario(jit):
        cube = jit(lambda x: CUBE.apply(x))
        with paddle.no_grad():
            silent = [cube(leaf(2)) for _ in range(2)]
        return silent, [cube(paddle.ones([2])) for _ in range(2)], cube(leaf(2))

    same_as_eager(scenario, fullgraph=True)


def test_a_break_inside_forward(same_as_eager):
    def forward(ctx, x, y):
        ctx.scale = 2.0
        sot.psdb.breakgraph()
        ctx.save_for_backward(y)
        return x * y

    custom = layer(forward, lambda ctx, g: (g * ctx.scale, g * ctx.saved_tensor()[0]))
    assert same_as_eager(lambda jit: differentiate(jit(lambda x, y: custom.apply(x, y)))).fallbacks == 0
