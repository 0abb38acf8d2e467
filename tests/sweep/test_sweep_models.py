"""Each family of `paddle.vision.models` is one graph for any batch and image size, and so are the sequence models."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.vision import models

import sot
from sot_executor.backends.native import replayed_nodes

# With the smallest image that each takes, and the arguments that make it smallest.
FAMILIES = {
    "resnet18": (40, {}),
    "mobilenet_v1": (40, {"scale": 0.25}),
    "mobilenet_v2": (40, {"scale": 0.25}),
    "mobilenet_v3_small": (40, {"scale": 0.5}),
    "shufflenet_v2_x0_25": (40, {}),
    "squeezenet1_1": (40, {}),
    "vgg11": (40, {"num_classes": 0, "batch_norm": True}),
    "alexnet": (72, {"num_classes": 0}),
    "googlenet": (96, {"num_classes": 0}),
    "inception_v3": (84, {"num_classes": 0}),
    "densenet121": (40, {}),
    "LeNet": (28, {"num_classes": 0}),
}


def is_adaptive_pool(node):
    """Its bins are no polynomial in a symbolic size, unless there is one bin."""
    return node.op == "pool2d" and node.args[9] and node.args[1] != [1, 1]


def test_every_family_is_listed():
    families = {getattr(models, name).__module__ for name in models.__all__}
    assert families == {getattr(models, name).__module__ for name in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph(family):
    side, options = FAMILIES[family]
    model = getattr(models, family)(**options)
    model.eval()
    sot.reset()
    replayed = set()

    def plan_only(graph, inputs):
        """Compiling them all would take minutes."""
        replayed.update(node.op for node in replayed_nodes(graph) if not is_adaptive_pool(node))
        return graph.replay

    translated = sot.symbolic_translate(model, fullgraph=True, dynamic=True, backend=plan_only)
    with paddle.no_grad():
        for batch, extra in ((2, 0), (1, 2)):
            image = paddle.rand([batch, 1 if family == "LeNet" else 3, side + extra, side + extra])
            ours, eager = (paddle.utils.flatten(run(image)) for run in (translated, model))
            assert [tensor.numpy().tobytes() for tensor in ours] == [tensor.numpy().tobytes() for tensor in eager]
    assert (sot.stats().graphs, sot.stats().internal_errors) == (1, 0)
    assert not replayed


def agrees(model, make_arguments):
    model.eval()
    sot.reset()
    translated = sot.symbolic_translate(model, fullgraph=True)
    with paddle.no_grad():
        for _ in range(2):
            arguments = make_arguments()
            for ours, eager in zip(
                *(paddle.utils.flatten(run(*arguments)) for run in (translated, model)), strict=True
            ):
                np.testing.assert_allclose(ours.numpy(), eager.numpy(), rtol=1e-4, atol=1e-5)
    return sot.stats()


def test_transformer_is_one_native_region():
    model = nn.Transformer(8, 2, 1, 1, 16)
    mask = model.generate_square_subsequent_mask(4)
    stats = agrees(model, lambda: (paddle.rand([2, 3, 8]), paddle.rand([2, 4, 8]), None, mask))
    assert (stats.graphs, stats.native_runs) == (1, 1)


@pytest.mark.parametrize("layer", [nn.SimpleRNN, nn.LSTM, nn.GRU])
def test_recurrent_layers_are_one_graph(layer):
    stats = agrees(layer(4, 3, 2, "bidirect"), lambda: (paddle.rand([2, 5, 4]), None, paddle.to_tensor([5, 3])))
    assert (stats.graphs, stats.cache_hits) == (1, 1)
