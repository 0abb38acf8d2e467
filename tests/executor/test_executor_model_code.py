"""The habits of published model libraries, each in a few lines."""

import dataclasses
import random
import typing
from collections import OrderedDict

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import sot


@dataclasses.dataclass
class Output(OrderedDict):
    loss: paddle.Tensor | None = None
    logits: paddle.Tensor | None = None

    def __post_init__(self):
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None:
                self[field.name] = value

    def __getitem__(self, key):
        return dict(self.items())[key] if isinstance(key, str) else tuple(self[name] for name in self.keys())[key]

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        super().__setattr__(key, value)


class Config:
    aliases: typing.ClassVar = {"n_embd": "width"}

    def __init__(self):
        self.width = 4

    def __getattribute__(self, name):
        return super().__getattribute__(super().__getattribute__("aliases").get(name, name))


class Remembering(nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = nn.Tanh()

    def forward(self, x):
        self.width, self.features = x.shape[-1], []
        handle = self.inner.register_forward_post_hook(lambda layer, inputs, output: self.features.append(output))
        self.last = self.inner(x)
        handle.remove()
        return self.inner(self.last) * self.width, self.features


class Called(nn.Layer):
    def __call__(self, *args, scale=1, **kwargs):
        return super().__call__(*args, **kwargs) * scale

    def forward(self, x):
        return x + 1


CONFIG, REMEMBERING, CALLED = Config(), Remembering(), Called()


def output_that_is_a_dataclass_and_an_ordered_dict(x):
    output = Output(logits=x * 2)
    return output, output[0] + output["logits"] + output.logits, output.loss


def config_that_overrides_getattribute(x):
    return x * CONFIG.n_embd, getattr(CONFIG, "absent", None)


def feature_probes(x):
    try:
        from paddle.nn.functional import softmax  # noqa: PLC0415
    except ImportError:
        softmax = None
    try:
        activation = F.fused_and_absent
    except AttributeError:
        activation = softmax
    return activation(x)


def locals_passed_on(x, axis=1, keepdim=True):
    return paddle.sum(**locals())


def isinstance_of_typing_classes(x):
    kinds = typing.Sequence, typing.Mapping, typing.Callable, typing.List, typing.Iterable  # noqa: UP006
    return [x + isinstance(thing, kind) for thing in ([x], {"x": x}, F.relu) for kind in kinds]


def shapes_as_tensors(x):
    rows, columns = paddle.shape(x)[0], paddle.shape(x)[1]
    image = F.interpolate(x[None, None], paddle.shape(x) * 2)
    return x.reshape([columns, rows]) + paddle.ones([rows]), paddle.arange(rows * columns), image


def attributes_and_hooks_in_forward(x):
    return REMEMBERING(x), REMEMBERING.last, len(REMEMBERING.inner._forward_post_hooks)


def overridden_call(x):
    return CALLED(x, scale=3)


def dict_keyed_by_tensors(x):
    y = x * 2
    known = {x: 1, y: 2, (x, y): 3}
    return x * known[x] + known[y] * known[x, y], x + 0 in known


def numpy_in(x):
    offsets = np.cumsum([1, 2, 3]).tolist()
    return x * np.sqrt(x.shape[1]) + paddle.to_tensor(np.arange(x.shape[1], dtype="float32")) + offsets[-1]


def einsum(x):
    return paddle.einsum("id,jd->ij", x, x), paddle.einsum("i...,j...->...ij", x, x)


def direct_calls_of_ops(x):
    return paddle._C_ops.relu(paddle._C_ops.matmul(x, x, False, True))


def queries_of_the_device_and_the_world(x):
    distributed = paddle.distributed
    facts = paddle.get_device(), paddle.is_compiled_with_cuda(), paddle.device.get_all_custom_device_type()
    records = paddle.base.framework._dygraph_tracer()._has_grad
    return x / distributed.get_world_size() + distributed.get_rank(), facts, x.place.is_cpu_place(), records


WHOLE = [
    output_that_is_a_dataclass_and_an_ordered_dict,
    config_that_overrides_getattribute,
    feature_probes,
    locals_passed_on,
    isinstance_of_typing_classes,
    shapes_as_tensors,
    attributes_and_hooks_in_forward,
    overridden_call,
    dict_keyed_by_tensors,
    numpy_in,
    einsum,
    direct_calls_of_ops,
    queries_of_the_device_and_the_world,
]


@pytest.mark.parametrize("function", WHOLE)
def test_captured_whole(same_as_eager, function):
    def scenario(jit):
        return [jit(function)(paddle.rand([rows, 4])) for rows in (2, 2, 3, 5, 6, 7)]

    assert same_as_eager(scenario, fullgraph=True).translations <= 3


def test_the_size_of_the_world_is_guarded(same_as_eager, monkeypatch):
    def f(x):
        return x / paddle.distributed.get_world_size()

    def scenario(jit):
        monkeypatch.setattr("paddle.distributed.parallel._global_parallel_env", None)
        alone = [jit(f)(paddle.ones([2])) for _ in range(3)]
        monkeypatch.setattr(paddle.distributed.parallel._get_global_parallel_env(), "_world_size", 4)
        return alone, jit(f)(paddle.ones([2]))

    same_as_eager(scenario)


def test_numpy_out_is_one_break(same_as_eager):
    def f(x):
        best = np.argsort((x * 2).numpy())[::-1]
        return x[paddle.to_tensor(best.copy())] + 1

    stats = same_as_eager(lambda jit: [jit(f)(paddle.rand([5])) for _ in range(4)])
    assert (stats.graph_breaks, stats.translations) == (1, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_draws_the_same_numbers_again(same_as_eager, reentrant):
    def block(x, weight):
        return F.dropout(paddle.tanh(x @ weight), 0.5) * (random.random() + np.random.rand())

    def f(x, weight):
        return recompute(block, F.dropout(x * 2), weight, use_reentrant=reentrant).square().sum()

    def scenario(jit):
        random.seed(0)
        gradients = []
        for _ in range(3):
            x, weight = (paddle.to_tensor(np.random.rand(4, 4), stop_gradient=False) for _ in range(2))
            jit(f)(x, weight).backward()
            gradients += [x.grad, weight.grad]
        return gradients, paddle.rand([1]), random.random()

    assert same_as_eager(scenario).fallbacks == 0


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.calls = nn.Linear(4, 4), nn.BatchNorm1D(4), []

    def forward(self, x, gain=1.0, shift=0.0):
        self.calls.append(paddle.is_grad_enabled())
        return self.norm(self.linear(x)).tanh() * gain + shift


@pytest.mark.parametrize(
    "reentrant", [pytest.param(False, marks=pytest.mark.needs_paddle_3_3("crashes on it in eager code")), True]
)
def test_recompute_is_one_break_and_both_of_its_calls_are_translated(same_as_eager, reentrant):
    def f(block, x):
        return recompute(block, x * 2, shift=0.5, use_reentrant=reentrant).square().sum()

    def scenario(jit):
        block, x = Block(), paddle.to_tensor(np.random.rand(3, 4).astype("float32"), stop_gradient=False)
        for _ in range(4):
            jit(f)(block, x).backward()
        return x.grad, block.linear.weight.grad, block.norm._mean, block.calls

    stats = same_as_eager(scenario)
    # Each step is four calls: before the break, the block twice, and after the break.
    assert (stats.graph_breaks, stats.fallbacks, stats.translations + stats.cache_hits) == (1, 0, 16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_of_what_cannot_be_translated_or_fails(same_as_eager, reentrant):
    def f(function, x):
        try:
            return recompute(function, x * 2, use_reentrant=reentrant)
        except (TypeError, ValueError) as error:
            return type(error), str(error)

    def scenario(jit):
        functions = sot.force_dynamic(lambda x: x + 1), lambda x: x.reshape([7]), lambda: 0, None
        return [jit(f)(each, paddle.to_tensor([1.0], stop_gradient=False)) for each in functions * 2]

    with sot.override(strict_mode=True):
        same_as_eager(scenario)


def test_auto_cast_leaves_only_its_net_change_in_a_graph(same_as_eager, monkeypatch):
    monkeypatch.setattr("sot_executor.capture.recording.modes._HAS_ACCELERATOR", False)

    def lists():
        return [sorted(names) for names in paddle.base.core._get_amp_op_list()]

    def f(x, peeks):
        with paddle.amp.auto_cast(False, custom_white_list=["tanh"]):
            with paddle.amp.auto_cast(False, custom_black_list=["tanh"]):
                y = x.tanh()
            inside = sot.force_dynamic(lists)() if peeks else None
        return y + 1, inside

    same_as_eager(lambda jit: [(jit(f)(paddle.rand([2]), peeks), lists()) for peeks in (True, False)])
    (graph,) = sot.explain(f)(paddle.rand([2]), False).graphs
    assert [node.op for node in graph.nodes] == ["tanh", "Tensor.__add__"]
