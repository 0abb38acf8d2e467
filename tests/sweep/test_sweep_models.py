"""Each family of `paddle.vision.models` is one graph, and the same one for any batch and image size."""

import paddle
import pytest
from paddle.vision import models

import sot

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


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph(family):
    side, options = FAMILIES[family]
    model = getattr(models, family)(**options)
    model.eval()
    sot.reset()
    translated = sot.symbolic_translate(model, fullgraph=True, dynamic=True, backend="replay")
    with paddle.no_grad():
        for batch, extra in ((2, 0), (1, 2)):
            image = paddle.rand([batch, 1 if family == "LeNet" else 3, side + extra, side + extra])
            ours, eager = (paddle.utils.flatten(run(image)) for run in (translated, model))
            assert [tensor.numpy().tobytes() for tensor in ours] == [tensor.numpy().tobytes() for tensor in eager]
    assert (sot.stats().graphs, sot.stats().internal_errors) == (1, 0)
