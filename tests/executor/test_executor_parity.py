"""What Paddle's own translator captures in strict mode is captured here too, with eager's result."""

import collections
import dataclasses
import enum
import functools
import math
import operator

import numpy as np
import paddle
import pytest

import sot

MODULES = {"functools": functools, "math": math, "operator": operator}
Point = collections.namedtuple("Point", "first second")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass
class Box:
    item: object
    scale: float = 2.0


@paddle.no_grad()
def frozen(x):
    return x * 2


def arguments(seed):
    rng = np.random.default_rng(seed)
    return {
        "x": paddle.to_tensor(rng.uniform(1, 2, (2, 3)).astype("float32")),
        "a": rng.uniform(1, 2, (2, 3)).astype("float32"),
        "b": rng.uniform(1, 2, (2, 3)).astype("float32"),
        "g": np.float32(rng.uniform(1, 2)),
        "h": np.int64(seed + 2),
        "n": seed + 2,
        "f": seed + 0.5,
        "text": "Hello",
        "xs": [3, 1, 2],
        "ts": (3, 1, 3),
        "d": {"p": 1, "q": 2},
        "box": Box(1),
    }


def lines(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(" ;; ")]


CONTAINERS = lines("""
    dict() ;; dict(d) ;; dict(k=x) ;; dict([("k", x)]) ;; dict(zip("ab", xs)) ;; dict.fromkeys(xs, x) ;; {**d, "r": x}
    d.get("p"), d.get("z", x) ;; list(d.keys()), list(d.values()), list(d.items()) ;; d.setdefault("z", x)
    d.update({"z": x}) ;; d.copy() ;; d.clear() ;; d.pop("p"), d.pop("z", x) ;; d.popitem() ;; d == {"q": 2, "p": 1}
    operator.setitem(d, 1, x), operator.delitem(d, "p") ;; "p" in d, "z" not in d, len(d), bool(d), list(d)
    tuple(xs), tuple(d), tuple(range(2)) ;; ts.count(3), ts.index(1)
    ts + (x,), ts * 2, ts[1:], ts == (3, 1, 3), ts != ()
    list(), list(ts), list(x) ;; xs.extend(ts), xs.append(x), xs.insert(1, x) ;; xs.remove(1), xs.pop(), xs.pop(0)
    xs.clear() ;; xs.sort() ;; xs.sort(key=operator.neg, reverse=True) ;; xs.reverse()
    xs.copy(), xs.count(1), xs.index(2)
    xs + [x], xs * 2, xs[::-1], xs == [3], [*xs, *ts] ;; operator.iadd(xs, [x])
    operator.setitem(xs, slice(1), [x, x])
    operator.delitem(xs, 0) ;; x in [x], 1 in xs, 4 not in ts, 1 in range(3), "ell" in text
    range(1, 7, 2)[1], len(range(3)), list(reversed(range(3))), range(2) == range(2) ;; slice(1, 2).stop, slice(3).step
    Point(x, 2).first, Point(first=1, second=x)[1], Point(1, 2)._fields ;; x.shape[1:], x.shape + [1]
    Box(x).item, Box(1) == Box(1), box.scale ;; Colour.RED == Colour.GREEN, Colour.RED.value, Colour.RED is Colour.RED
""")
BUILTINS = lines("""
    list(enumerate(xs)), list(enumerate(x)) ;; list(zip(xs, x)) ;; list(map(lambda p, q: p * q, xs, x))
    list(reversed(xs))
    next(iter(xs)), next(item for item in x) ;; sum(xs), sum([x, x], x), sum(x)
    max(xs), min(ts), max(n, 3), min(f, 2, 9)
    any(xs), all(ts), any(item > 2 for item in xs)
    functools.reduce(operator.add, [x, x]), functools.reduce(max, xs, 0)
    functools.partial(paddle.add, x)(x) ;; abs(-n), abs(x), pow(n, 2), pow(n, 2, 5), pow(x, 2) ;; ord("a"), chr(65)
    isinstance(x, paddle.Tensor), isinstance(n, (str, int)), isinstance(a, np.ndarray), isinstance(g, np.floating)
    type(x) is paddle.Tensor, type(n)(f), type(xs)(ts) ;; bool(n), int(f), float(n), complex(2), str(3), not f
    hasattr(box, "item"), hasattr(x, "absent"), getattr(box, "absent", x) ;; setattr(box, "item", 2), box.item
    x is None, x is not x, box is box, n is None ;; ValueError("no").args, isinstance(KeyError(), LookupError)
    "{} {}".format(1, text), f"{text!r:>9} {3.5:.1f}", "%s" % text ;; text.lower(), text.encode("utf-8"), text[1:] + "!"
    text.startswith("He"), text.endswith("l", 0, 4), len(text), text * 2, text < "Z"
    n + 1, n - f, n * f, n / 2, n // 2, n % 2, n**2, -n, ~n, n << 1, n >> 1, n & 1, n | 1, n ^ 1
    n > 0, f <= 100, n != f
    x * (n / 2), x + n**0.5, x.shape[0] * f, x.reshape([x.shape[0] * x.shape[1]])
""")
MATH = [
    f"x * math.{name}(f / 100 + {name == 'acosh'})"
    for name in """
        acos acosh asin asinh atan atanh cbrt ceil cos cosh degrees erf erfc exp exp2 expm1 fabs floor gamma isfinite
        isinf isnan lgamma log log10 log1p log2 radians sin sinh sqrt tan tanh trunc ulp
        """.split()
] + lines("math.factorial(4), math.isqrt(n), math.frexp(2.5), math.modf(2.5), math.fsum(xs), math.pow(n, 2)")
NUMPY = lines("""
    a + b, a - 1, 2 * a, a / b, a // b, a % b, a**2, -a, a @ b.T ;; a == b, a < b, (a > 1.5) & (b > 1.5)
    np.add(a, b), np.subtract(a, 1), np.multiply(a, b), np.divide(a, b), np.equal(a, b), np.exp(a)
    x + a, a + x, x * (a - b), a / x, x > a, paddle.to_tensor(a * 2) + x ;; x * g, g * x, x + h, x / np.sqrt(n)
    a[0], a[:, 1], a[0, 1], a[..., None], x * a[0, 0], x * a.sum()
    len(a), a.shape, a.ndim, a.size, a.dtype == "float32"
    [row for row in a], [x + row for row in a]
    a.astype("float64"), a.reshape(3, 2), a.mean(axis=0), np.concatenate([a, b])
    g + 1, g * g, h - 1, h / 2, -g, g.item(), h.item(), int(h), float(g), bool(g > 0), not g
    np.sqrt(f), np.maximum(n, 3), np.float32(f), np.prod(x.shape), np.pi * x ;; x.tile([h, 1]), paddle.full([2], g)
    np.array([1, 2]), np.zeros((2, 2)), np.arange(3), x.reshape(paddle.to_tensor([3, 2]))
""")
PADDLE = lines("""
    x.dtype == paddle.float32, x.ndim, x.size, x.stop_gradient, x.persistable, x.type == x.type, bool(x.name)
    x.is_complex(), x.is_integer(), x.is_floating_point(), paddle.is_tensor(x), x.dim(), x.T, x.mT, x.grad
    x.place.is_cpu_place(), x.place == x.place, paddle.get_device(), paddle.CPUPlace() == paddle.CPUPlace()
    paddle.is_compiled_with_cuda(), paddle.is_compiled_with_xpu(), paddle.device.is_compiled_with_custom_device("npu")
    paddle.device.cuda.device_count(), paddle.device.get_all_device_type(), paddle.amp.is_bfloat16_supported()
    paddle.distributed.get_world_size(), paddle.distributed.get_rank(), paddle.distributed.is_initialized()
    paddle.in_dynamic_mode(), paddle.is_grad_enabled(), paddle.get_default_dtype(), paddle.finfo(x.dtype).max
    frozen(x) ;; paddle.nn.ReLU()(x), paddle.nn.Softmax(0)(x)
    paddle.incubate.nn.functional.swiglu(x, x) ;; paddle.tensor.fill_constant([2], "float32", f)
""")


SHAPE_METHOD = pytest.param("x.shape.numel()", marks=pytest.mark.needs_paddle_3_3("has plain lists for shapes"))


@pytest.mark.parametrize("case", [*CONTAINERS, *BUILTINS, *MATH, *NUMPY, *PADDLE, SHAPE_METHOD])
def test_expression(same_as_eager, case):
    names = [name for name in arguments(0) if name in compile(case, "<case>", "eval").co_names or f" {name} " in case]
    function = eval(f"lambda {', '.join(arguments(0))}: ({case})", globals() | MODULES)

    def scenario(jit):
        translated, calls = jit(function), [arguments(seed) for seed in range(5)]
        return [(translated(**call), [call[name] for name in names if name != "box"]) for call in calls]

    assert same_as_eager(scenario, fullgraph=True, backend="replay").translations <= 3


def loops(x, xs):
    total = 0
    for position, item in enumerate(xs):
        if item == 1:
            continue
        while position < 2:
            position += 1
            x = x + item
        total += position
        if total > 3:
            break
    else:
        total = -1
    return x, total


def unpacking(x, xs):
    first, *rest = xs
    top, bottom = x
    (p, q), r = (top, first), rest
    del first
    return paddle.add(*[p, bottom], **{"name": None}), q, r


def exceptions(x, xs):
    try:
        try:
            raise KeyError(len(xs))
        except (KeyError, IndexError) as error:
            raise ValueError("outer") from error
        finally:
            x = x + 1
    except ValueError as error:
        return x, error.args, type(error.__cause__)


def generators(x, xs):
    def inner():
        received = yield x
        yield from xs
        yield received

    running = inner()
    return next(running), running.send(x * 2), list(running)


def closures(x, xs):
    count = 0

    def bump(by=1, *, times=2):
        nonlocal count
        count += by * times
        return x * count

    return bump(), bump(2, times=1), {item: x + item for item in xs}


def contexts(x, xs):
    with paddle.no_grad(), paddle.amp.auto_cast(level="O1", dtype="bfloat16"):
        y = x * 2
    with paddle.set_grad_enabled(True), paddle.amp.auto_cast(False, custom_white_list={"add"}):
        return y, x + y


def layer_containers(x, xs, layers=paddle.nn.LayerList([paddle.nn.Linear(3, 3), paddle.nn.Tanh()])):
    for layer in layers[::-1]:
        x = layer(x)
    return layers[-1](x), len(layers), layers.training


@pytest.mark.parametrize(
    "function",
    [loops, unpacking, exceptions, generators, closures, contexts, layer_containers],
    ids=lambda f: f.__name__,
)
def test_statements(same_as_eager, function):
    def scenario(jit):
        return [jit(function)(call["x"], call["xs"]) for call in map(arguments, range(3))]

    assert same_as_eager(scenario, fullgraph=True, backend="replay").translations <= 2


def test_an_array_that_changes_between_calls_is_read_again():
    weights = np.ones(3, "float32")
    scaled = sot.symbolic_translate(lambda x: x * (weights * 2) + weights.sum(), fullgraph=True)
    for value in (1, 2, 3):
        weights[:] = value
        assert scaled(paddle.ones([3])).tolist() == [5 * value] * 3
    assert sot.stats().translations == 1


def test_arrays_are_new_in_each_call_and_views_stay_views():
    make = sot.symbolic_translate(lambda a: (np.zeros(2), np.zeros(2), a[1:]), fullgraph=True)
    base = np.arange(3)
    results = [array for _ in range(2) for array in make(base)]
    assert len({id(array) for array in results}) == 6
    assert results[-1].base is base


def test_a_write_to_an_array_is_seen_by_what_follows(same_as_eager):
    def edit(a):
        before = a * 2
        a[0] = 5
        a += 1
        return before, a * 2, paddle.to_tensor(a)

    same_as_eager(lambda jit: [jit(edit)(np.arange(3.0)) for _ in range(2)])


def test_a_loop_over_an_array_sees_writes_ahead_of_it(same_as_eager):
    def accumulate(a):
        for at, item in enumerate(a[:-1]):
            a[at + 1] += item
        return a

    same_as_eager(lambda jit: [jit(accumulate)(np.arange(4)) for _ in range(2)])


def test_numpy_warns_once_for_each_call():
    divide = sot.symbolic_translate(lambda a, b: a / b)
    divide(np.ones(2), np.ones(2))
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
            divide(np.ones(2), np.zeros(2))
        assert [warning.filename for warning in caught] == [__file__]
