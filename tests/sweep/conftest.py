"""Runs one expression eagerly and translated, and audits each op of its graphs against the table of facts."""

import functools
import operator
import os
import re
import warnings

import numpy as np
import paddle
import pytest
from paddle.base import core

import sot
from sot_executor.capture.trace.data_sizes import CHECK
from sot_executor.graph import Opaque, Poly, Symbol, Var
from sot_executor.graph.ir import leaves, map_leaves
from sot_executor.ops import OPS

NAMESPACE = {
    **{name: getattr(paddle, name) for name in ("nn", "linalg", "fft", "signal", "_C_ops")},
    "paddle": paddle,
    "F": paddle.nn.functional,
    "np": np,
    "operator": operator,
    "put": operator.setitem,
    "at": np.s_,
}
HOSTILE = np.array([np.nan, np.inf, -np.inf, 0, -1, 1e30, -2.5, 1])


class Data:
    """The arguments that a case may name. Their shapes follow from the two sizes `n` and `m`."""

    def __init__(self, n, m, seed, hostile):
        self.n, self.m, self.hostile, self.rng = n, m, hostile, np.random.default_rng(seed)

    def real(self, *shape, low=-2, high=2):
        return (self.rng.choice(HOSTILE, shape) if self.hostile else self.rng.uniform(low, high, shape)).astype("f4")

    def unit(self, *shape):
        return self.real(*shape, low=0.1, high=0.9)

    def whole(self, *shape):
        return self.rng.integers(*((-2, 2) if self.hostile else (1, 6)), shape)

    def below(self, limit, *shape):
        return self.rng.integers(0, limit, shape)

    def definite(self):
        root = self.real(self.m, self.m) / self.m
        return root @ root.T + np.eye(self.m, dtype="f4")


TENSORS = {
    "x y z": lambda d: d.real(d.n, d.m),
    "p q": lambda d: d.unit(d.n, d.m),
    "v w": lambda d: d.real(d.m),
    "u": lambda d: d.real(d.n),
    "col": lambda d: d.real(d.n, 1),
    "k": lambda d: d.real(d.m, d.n),
    "s": lambda d: d.unit(),
    "i j": lambda d: d.whole(d.n, d.m),
    "b c": lambda d: d.below(2, d.n, d.m) > 0,
    "pm": lambda d: (d.below(2, d.n, d.m) * 2 - 1).astype("f4"),
    "cx": lambda d: d.real(d.n, d.m).astype("c8") * np.complex64(1 + 2j),
    "label": lambda d: d.below(d.m, d.n),
    "label4": lambda d: d.below(4, d.n),
    "ids": lambda d: d.below(4, d.n, d.m),
    "rows": lambda d: d.below(d.n, 2),
    "cols": lambda d: d.below(d.m, d.n, d.m),
    "spd": Data.definite,
    "vec vec2": lambda d: d.real(d.n, 4),
    "tok tok2": lambda d: d.real(d.n, d.m, 4),
    "heads": lambda d: d.real(d.n, d.m, 2, 4),
    "seq": lambda d: d.real(d.n, 4, d.m + 4),
    "img": lambda d: d.real(d.n, 4, d.m + 4, d.m + 5),
    "vol": lambda d: d.real(d.n, 4, d.m + 3, 4, 5),
    "ch ch2": lambda d: d.unit(4),
    "w0": lambda d: d.real(4, 4),
    "w1": lambda d: d.real(4, 4, 3),
    "w2": lambda d: d.real(4, 4, 3, 3),
    "w3": lambda d: d.real(4, 4, 2, 2, 2),
}
OTHERS = {
    "arr arr2": lambda d: d.real(d.n, d.m),
    "iarr": lambda d: d.below(d.n, 3),
    "rate": lambda d: float(d.rng.choice(HOSTILE) if d.hostile else d.rng.uniform(0.1, 0.9)),
    "n": lambda d: d.n,
    "m": lambda d: d.m,
    "step": lambda d: int(d.rng.integers(*((-1, 2) if d.hostile else (2, 1000)))),
}
MAKERS = {
    name: (make, table is TENSORS) for table in (TENSORS, OTHERS) for key, make in table.items() for name in key.split()
}


def arguments(names, sizes, seed, gradients=False, hostile=False, strided=False):
    def tensor(array):
        if strided and array.ndim > 1:
            return paddle.to_tensor(array.T.copy()).transpose(list(range(array.ndim))[::-1])
        return paddle.to_tensor(array, stop_gradient=not (gradients and array.dtype.kind in "fc"))

    data = Data(*sizes, seed, hostile)
    with np.errstate(all="ignore"):
        return [tensor(make(data)) if is_tensor else make(data) for make, is_tensor in map(MAKERS.get, names)]


def tensors_in(tree):
    return [leaf for leaf in flat(tree) if isinstance(leaf, paddle.Tensor)]


def flat(tree):
    if isinstance(tree, (list, tuple)):
        return [leaf for item in tree for leaf in flat(item)]
    return [tree]


def with_shapes(result):
    """Translated along with the case, so that the sizes are those that the translation believes."""
    return result, [(list(tensor.shape), tensor.dtype, tensor.stop_gradient) for tensor in tensors_in(result)]


def plain(value):
    if isinstance(value, paddle.Tensor):
        return (str(value.dtype), value.stop_gradient, value.numpy() if value._is_initialized() else value.shape)
    if isinstance(value, (list, tuple)):
        return (type(value).__name__, *map(plain, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def assert_same(ours, eager, tolerance):
    assert type(ours) is type(eager), (ours, eager)
    if isinstance(eager, tuple):
        assert len(ours) == len(eager), (ours, eager)
        for left, right in zip(ours, eager):
            assert_same(left, right, tolerance)
    elif isinstance(eager, (np.ndarray, np.generic, float)):
        assert np.shape(ours) == np.shape(eager) and np.result_type(ours) == np.result_type(eager), (ours, eager)
        if np.asarray(ours).tobytes() != np.asarray(eager).tobytes():
            np.testing.assert_allclose(ours, eager, rtol=tolerance, atol=tolerance)
    else:
        assert ours == eager


def shares(left, right):
    return left._is_initialized() and right._is_initialized() and left._is_shared_buffer_with(right)


def observe(function, args, layer, seed):
    """All that a caller can tell about one call."""
    paddle.seed(seed)
    held = [*layer.parameters(), *layer.buffers()] if layer else []
    try:
        result = function(layer, *args)
    except (sot.GraphBreakError, sot.InternalError):
        raise
    except Exception as error:
        return ("raised", type(error), plain(args))
    everything = tensors_in([result, args])
    aliasing = tuple((a is b, shares(a, b)) for a in tensors_in(result) for b in everything)
    seen = [plain(result), plain(args), aliasing, plain(paddle.rand([1]))]
    if outputs := [tensor for tensor in tensors_in(result) if not tensor.stop_gradient and tensor.is_floating_point()]:
        try:
            sum((tensor * tensor).sum().cast("float32") for tensor in outputs).backward()
        except Exception as error:
            seen.append(type(error))
        seen.append(plain([tensor.grad for tensor in tensors_in([args, held]) if tensor.is_leaf]))
    return ("returned", *seen, plain(held))


class Audit:
    """A backend that runs a graph op by op, and notes each way in which the graph has misdescribed one."""

    def __init__(self):
        self.faults = []

    def __call__(self, graph, example_inputs):
        return functools.partial(self.run, graph)

    def run(self, graph, *inputs):
        self.values, self.wrote = dict(zip(graph.inputs, inputs)), False
        self.inputs = tensors_in(inputs)
        earlier = len(self.faults)
        for node in graph.nodes:
            try:
                self.step(node)
            except ValueError:
                if node.op == CHECK:  # the sizes so far were a bet, and it is lost
                    self.faults[earlier:] = [fault for fault in self.faults[earlier:] if " leaves " not in fault]
                raise
        return tuple(self.values[var] for var in graph.outputs)

    def evaluate(self, leaf):
        if isinstance(leaf, Poly):
            return leaf.substitute(self.values)
        return self.values[leaf] if isinstance(leaf, (Var, Opaque, Symbol)) else leaf

    def expect(self, condition, node, fault):
        if not condition:
            self.faults.append(f"{node.op} {fault}")

    def step(self, node):
        operands = {var: self.values[var] for var in node.operands() if isinstance(var, Var)}
        before = {var: tensor.numpy().tobytes() for var, tensor in operands.items() if tensor._is_initialized()}
        state = core.default_cpu_generator().get_state().__getstate__()
        args, values = map_leaves(self.evaluate, (node.args, tuple(node.kwargs.values())))
        try:
            result = node.target(*args, **dict(zip(node.kwargs, values)))
        except Exception as error:
            self.expect(not self.wrote, node, f"fails after a write to an input: {error}")
            self.expect(node.fallible, node, f"fails, but is not fallible: {error}")
            raise
        self.expect(node.random or state == core.default_cpu_generator().get_state().__getstate__(), node, "is random")
        for var, data in before.items():
            if operands[var].numpy().tobytes() != data:
                self.expect(any(shares(operands[var], operands[w]) for w in node.writes), node, f"writes {var}")
        self.wrote |= any(shares(operands[var], tensor) for var in node.writes for tensor in self.inputs)
        self.values.update({new: operands[old] for old, new in node.renames.items()})
        for var, tensor in zip(leaves(node.result), leaves(result), strict=True):
            if var in self.values:
                self.expect(self.values[var] is tensor, node, "returns its argument only sometimes")
            elif var is not None:
                self.values[var] = tensor
                self.expect(all(tensor is not other for other in operands.values()), node, "returns its argument")
                viewed = any(shares(tensor, other) for other in operands.values())
                self.expect(not viewed or OPS[node.op].view or node.kwargs.get("out"), node, "is a view")
        self.values |= {x: tensors_in(result)[at].shape[axis] for x, (at, axis) in node.defines.items()}
        for var in [*node.results(), *(operands.keys() - node.renames.keys())]:
            if var.dtype != "void":
                tensor = self.values[var]
                found = (str(tensor.dtype).removeprefix("paddle."), tuple(tensor.shape), tensor.stop_gradient)
                promised = (var.dtype, tuple(map(self.evaluate, var.shape)), var.stop_gradient)
                self.expect(found == promised, node, f"leaves {var} as {found}, not {promised}")


class Comparison:
    """An expression, `Layer(...) <- arguments`, or `Layer(...) => an expression of layer`.

    With SOT_BACKEND set, that backend replaces the audit.
    """

    def __init__(self, text, **options):
        constructor, _, expression = re.sub(" <- (.*)", r" => layer(\1)", text).rpartition(" => ")
        self.names = [name for name in compile(expression, "<case>", "eval").co_names if name in MAKERS]
        header = f"lambda layer, {', '.join(self.names)}:"
        self.bare = eval(f"{header} ({expression})", {**NAMESPACE})
        self.eager = eval(f"{header} with_shapes(({expression}))", {**NAMESPACE, "with_shapes": with_shapes})
        self.layers = [self.build(constructor) for _ in range(2)]
        self.audit, self.calls = Audit(), 0
        self.compiled = os.environ.get("SOT_BACKEND", "replay") != "replay"
        sot.reset()
        self.translated = sot.symbolic_translate(
            self.eager, backend=os.environ.get("SOT_BACKEND", self.audit), **options
        )

    @classmethod
    def runs_eagerly(cls, text):
        try:
            case = cls(text)
            case.eager(case.layers[0], *arguments(case.names, (3, 4), seed=1))
        except Exception:
            return False
        return True

    @staticmethod
    def build(constructor):
        paddle.seed(0)
        np.random.seed(0)
        return eval(constructor, {**vars(paddle.nn), **NAMESPACE, "evaluating": evaluating}) if constructor else None

    def call(self, n, m, gradients=False, **kinds):
        """Compare one call on fresh data, and say whether eager code returned."""
        self.calls += 1
        seen = []
        for function, layer in zip((self.eager, self.translated), self.layers):
            args = arguments(self.names, (n, m), self.calls, gradients, **kinds)
            with paddle.set_grad_enabled(gradients or layer is None), warnings.catch_warnings(action="ignore"):
                seen.append(observe(function, args, layer, self.calls))
        assert not self.audit.faults
        assert sot.stats().internal_errors == 0
        # Compiled code sums in another order, which decides where infinities cancel into NaN.
        outcome_only = self.compiled and kinds.get("hostile")
        assert_same(*((found[0] if outcome_only else found) for found in seen[::-1]), 1e-3 if self.compiled else 1e-6)
        return seen[0][0] == "returned"


def evaluating(layer):
    layer.eval()
    return layer


@pytest.fixture(scope="session")
def compare():
    return Comparison
