"""Export whole families of models, and compare what `paddle.jit.load` gives with eager code at other sizes.

    python tests/export/run.py [PART_OF_A_NAME ...]

With MODEL_LIBRARIES set, it also exports the published models that `benchmarks/libraries` runs for inference.
"""

import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path

import paddle
from paddle import nn
from paddle.utils import flatten
from paddle.vision import models

import sot
from sot_executor.capture.polyfills.translated import tensors_in
from sot_executor.graph.comparison import difference

# For each family of `paddle.vision.models`, its smallest member and the side of a small image that it takes.
VISION = {
    **dict.fromkeys("resnet18 resnext50_32x4d wide_resnet50_2 densenet121 squeezenet1_0 squeezenet1_1".split(), 48),
    **dict.fromkeys("mobilenet_v1 mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_25 shufflenet_v2_swish".split(), 48),
    "vgg11": 32,
    "inception_v3": 80,
    "googlenet": 224,
    "alexnet": 224,
}


def vision(name, side):
    """These two flatten a map of a fixed size, so only their batch can vary."""
    more = 0 if name in ("googlenet", "alexnet") else 17
    return getattr(models, name)(), [
        [paddle.randn([n, 3, side + k * more, side + 2 * k * more])] for n, k in ((2, 0), (1, 1))
    ]


def sequences(model, count=1):
    return model, [[paddle.randn([n, length + k, 8]) for k in range(count)] for n, length in ((2, 5), (3, 9))]


def cases():
    yield "LeNet", lambda: (models.LeNet(), [[paddle.randn([n, 1, 28, 28])] for n in (2, 1)])
    for name, side in VISION.items():
        yield name, functools.partial(vision, name, side)
    for cls in (nn.SimpleRNN, nn.LSTM, nn.GRU):
        for options in ({}, {"num_layers": 2, "direction": "bidirect", "dropout": 0.2}, {"time_major": True}):
            yield f"{cls.__name__} {options}", lambda cls=cls, options=options: sequences(cls(8, 6, **options))
    yield "MultiHeadAttention", lambda: sequences(nn.MultiHeadAttention(8, 2))
    yield "Transformer", lambda: sequences(nn.Transformer(8, 2, 1, 1, 16), count=2)
    if "MODEL_LIBRARIES" in os.environ:
        yield from published()


def published():
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    sys.path.insert(0, str(benchmarks))
    import bench

    bench.load_suite(benchmarks / "libraries", threads=1)
    for module in ("published_models", "further_models"):
        for name, workload in vars(sys.modules[f"suite_{module}"]).items():
            if name.startswith(("nlp_ernie", "seg_", "more_")):
                yield name, functools.partial(calls_of, workload)


def calls_of(workload):
    """The model that a workload translates, with the options that it passes, and the tensors of each call."""
    calls = []

    def spy(model):
        return lambda *args, **kwargs: (
            calls.append((functools.partial(model, **kwargs), args)) or model(*args, **kwargs)
        )

    made = workload(spy)
    for inputs in made.inputs:
        made.step(*inputs)
    model, first = calls[0]
    return lambda *tensors: model(*paddle.utils.pack_sequence_as(first, tensors)), [flatten(args) for _, args in calls]


def check(model, calls, path):
    if isinstance(model, nn.Layer):
        model.eval()
    shapes = [zip(*(call[at].shape for call in calls), strict=True) for at in range(len(calls[0]))]
    varying = {at: [axis for axis, sizes in enumerate(each) if len(set(sizes)) > 1] for at, each in enumerate(shapes)}
    for axes, tried in ((None, calls[:1]), (varying, calls)):
        sot.export(model, calls[0], path, dynamic_axes=axes)
        loaded = paddle.jit.load(path)
        for call in tried:
            for expected, found in zip(tensors_in(model(*call)), flatten(loaded(*call)), strict=True):
                assert not (problem := difference(expected, found)), problem


def main():
    warnings.simplefilter("ignore", DeprecationWarning)
    failures = 0
    for name, make in cases():
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        with tempfile.TemporaryDirectory() as folder, paddle.no_grad():
            try:
                check(*make(), f"{folder}/model")
                print(f"{name}: passed", flush=True)
            except Exception as error:
                failures += 1
                print(f"{name}: {type(error).__name__}: {error}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
