"""The steps of random tensor programs, grouped by how they round.

Each maps two tensors `a` and `b` of shape [n, 4, h, w] to a third, so any can follow any other. `p` holds a matrix,
filters, two vectors, the integers `ids`, a float `s` and an int `k`.
"""

from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import _C_ops


def of_a(module, names):
    return {name: lambda a, b, p, f=getattr(module, name): f(a) for name in names.split()}  # noqa: B008


def of_both(names):
    return {name: lambda a, b, p, f=getattr(paddle, name): f(a, b) for name in names.split()}  # noqa: B008


def spread(x, like):
    return x.astype(like.dtype).expand_as(like)


def along_each_axis(names, axes=(0, 1, -1, (2, 3))):
    def step(function, axis, a, b, p):
        return spread(function(a, axis=axis, keepdim=True), a)

    return {f"{name} {axis}": partial(step, getattr(paddle, name), axis) for name in names.split() for axis in axes}


def resized(x, like, **options):
    return F.interpolate(x, like.shape[2:], **options)


def labels(b):
    return b.argmax(1, keepdim=True)


def probabilities(x):
    return paddle.where(x.isnan(), paddle.ones_like(x), x).clip(0, 1)


def writable(x):
    return x if x.stop_gradient else x.clone()


def assign_channel(a, b, p):
    a = writable(a)
    a[:, 1] = b.detach()[:, 2] * 2
    return a


def assign_border(a, b, p):
    a = writable(a)
    a[..., ::2, -1] = p.s
    return a


def write_through_view(a, b, p):
    a = writable(a)
    a.detach()[:, 1:3].scale_(2.0)
    return a


def momentum(a, b, p):
    weight, velocity = a.detach().clone(), b.detach().clone()
    with paddle.no_grad():
        rate = paddle.full([1], 0.5, a.dtype)
        _C_ops.momentum_(weight, b.detach() * 2, velocity, rate, None, p.s, True, "l2_decay", 0.25, False, 1.0)
        _C_ops.sgd_(weight, rate * p.k, velocity, None, False)
    return weight


# The bits of these results are fixed by IEEE 754, so ties and kinks that reach them are checked exactly.
EXACT = {
    **of_a(paddle, "abs sign floor ceil trunc round square reciprocal neg clone triu tril"),
    **of_a(F, "relu relu6 hardtanh leaky_relu softsign"),
    **of_both("add subtract multiply divide maximum minimum fmax fmin"),
    **along_each_axis("max min amax"),
    **along_each_axis("argmax argmin", (1, -1)),
    "numbers": lambda a, b, p: (p.s - a) * p.k + b / p.s,
    "sizes": lambda a, b, p: a * a.shape[-1] - b / b.shape[0],
    "floored": lambda a, b, p: a.detach() // 2 + b.detach() % p.s,
    "clip": lambda a, b, p: a.clip(p.s, 3),
    "where": lambda a, b, p: paddle.where(a > b, a, b * 2),
    "safe division": lambda a, b, p: paddle.where(b != 0, a / b, paddle.zeros_like(a)),
    "masked_fill": lambda a, b, p: a.masked_fill((b == p.s) | b.isnan(), -1.0),
    "tests": lambda a, b, p: spread((a <= b).any(1, keepdim=True) ^ (a.isfinite() & ~b.isinf()).all(0), a),
    "integers": lambda a, b, p: (a.astype("int32") * p.k // 3 + b.astype("int32") % 5).astype(a.dtype),
    "prelu": lambda a, b, p: F.prelu(a, p.scale.detach() if a.stop_gradient else p.scale),  # or eager crashes
    "bias": lambda a, b, p: a + p.bias.reshape([4, 1, 1]),
    "full": lambda a, b, p: paddle.full_like(a, p.s) + paddle.arange(a.shape[-1]).astype(a.dtype),
    "dropout": lambda a, b, p: F.dropout(a, 0.5),
    "concat": lambda a, b, p: paddle.concat([a[:, 1:], b[:, :1]], 1),
    "split": lambda a, b, p: paddle.concat(a.split(2, 1)[::-1], 1),
    "stack": lambda a, b, p: paddle.stack([*a.unbind(1)[2:], *b.unbind(1)[::2]], 1),
    "moves": lambda a, b, p: a.flip([0, 3]).roll(1, 2),
    "transpose": lambda a, b, p: (a.transpose([0, 3, 2, 1]) * 2).reshape(a.shape),
    "tile": lambda a, b, p: a[:, :2].tile([1, 2, 1, 1]) - b[:, 2:].repeat_interleave(2, 1),
    "pad": lambda a, b, p: F.pad(a, [1, 0, 0, 2], value=p.s)[..., 2:, :-1] * 1,
    "reflect": lambda a, b, p: F.pad(a, [1, 0, 0, 1], "reflect")[..., 1:, :-1] * 1,
    "gather": lambda a, b, p: paddle.gather(a, p.ids, 1),
    "index": lambda a, b, p: a[:, p.ids],
    "take_along_axis": lambda a, b, p: spread(a.take_along_axis(labels(b), 1), a),
    "embedding": lambda a, b, p: F.embedding(a.argmax(1), p.matrix).transpose([0, 3, 1, 2]) + b,
    "one_hot": lambda a, b, p: F.one_hot(a.argmin(1), 4).astype(a.dtype).transpose([0, 3, 1, 2]) * b,
    "shuffles": lambda a, b, p: F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(a, 2), 2) * 2, 2),
    "max_pool": lambda a, b, p: F.max_pool2d(a, 3, 1, 1),
    "strided max_pool": lambda a, b, p: resized(F.max_pool2d(a, 2, 2, ceil_mode=True), a),
}
# These are exact too, and share memory with `a` or overwrite it.
ALIASING = {
    "detach": lambda a, b, p: a.detach(),
    "view": lambda a, b, p: a.unsqueeze(1).flatten(0, 1)[:, :4],
    "add_": lambda a, b, p: writable(a).add_(b.detach() * 2),
    "clip_": lambda a, b, p: writable(a).clip_(-1, 3),
    "assign channel": assign_channel,
    "assign border": assign_border,
    "write through view": write_through_view,
}
# The exact result of slightly different operands, rounded.
RELATIVE = {
    **of_a(paddle, "exp log log1p sqrt rsqrt sin cos atan"),
    **of_both("pow"),
    **along_each_axis("sum mean"),
    **{f"** {n}": lambda a, b, p, n=n: a**n for n in (2, 3, -1, 0.5, 2.5)},
    "** s": lambda a, b, p: a**p.s,
    "prod": lambda a, b, p: spread(a.prod(1, keepdim=True), a),
    "cumsum": lambda a, b, p: a.cumsum(-1) + b.cumsum(1),
    "add_n": lambda a, b, p: paddle.add_n([a, b, a]),
    "lerp": lambda a, b, p: paddle.lerp(a, b, p.s),
    "index_add": lambda a, b, p: paddle.index_add(a, p.ids, 1, b),
    "linear": lambda a, b, p: F.linear(a.transpose([0, 3, 2, 1]), p.matrix, p.bias).transpose([0, 3, 2, 1]),
    "matmul": lambda a, b, p: paddle.matmul(a, b, transpose_y=True) @ b,
    "einsum": lambda a, b, p: paddle.einsum("nchw,cd->ndhw", a, p.matrix),
    "conv": lambda a, b, p: F.conv2d(a, p.filters, p.bias, padding=1),
    "dilated conv": lambda a, b, p: F.conv2d(a, p.filters[:, :2] * 1, padding=2, dilation=2, groups=2),
    "depthwise conv": lambda a, b, p: F.conv2d(a, p.filters[:, :1] * 1, padding=1, groups=4),
    "padded conv": lambda a, b, p: resized(F.conv2d(a, p.matrix.reshape([4, 4, 1, 1]), stride=2, padding=1), a),
    "transposed conv": lambda a, b, p: resized(F.conv2d_transpose(a, p.filters, stride=2, padding=1), a),
    "avg_pool": lambda a, b, p: F.avg_pool2d(a, 3, 1, 1) + F.adaptive_avg_pool2d(b, 1),
    "bilinear": lambda a, b, p: F.interpolate(a, scale_factor=2, mode="bilinear")[..., ::2, 1::2] * 1,
    "momentum": momentum,
    "nll_loss": lambda a, b, p: spread(F.nll_loss(a, labels(b)[:, 0], p.scale.detach(), 2, "none").unsqueeze(1), a),
    "huber": lambda a, b, p: F.smooth_l1_loss(a, b, "none"),
}
# The formulas of these, or of their gradients, subtract nearly equal terms. So a small result has the error of a 1.
ABSOLUTE = {
    **of_a(paddle, "expm1 tanh erf"),
    **of_a(F, "sigmoid silu swish gelu elu softplus mish log_sigmoid hardswish hardsigmoid normalize label_smooth"),
    **along_each_axis("logsumexp"),
    **{f"softmax {axis}": lambda a, b, p, axis=axis: F.softmax(a, axis) for axis in (1, -1)},
    "log_softmax": lambda a, b, p: F.log_softmax(a),
    "tanh gelu": lambda a, b, p: F.gelu(a, approximate=True),
    "swiglu": lambda a, b, p: _C_ops.swiglu(a, b),
    "layer_norm": lambda a, b, p: F.layer_norm(a.moveaxis(1, 3), 4, p.scale, p.bias).moveaxis(3, 1),
    "group_norm": lambda a, b, p: F.group_norm(a, 2, weight=p.scale, bias=p.bias),
    "instance_norm": lambda a, b, p: F.instance_norm(a, weight=p.scale, bias=p.bias),
    "batch_norm": lambda a, b, p: F.batch_norm(a, p.bias.detach() * 1, p.scale.detach() * 1, p.scale, p.bias, True),
    "frozen batch_norm": lambda a, b, p: F.batch_norm(a, p.bias.detach(), p.scale.detach().abs(), p.scale, p.bias),
    "cross_entropy": lambda a, b, p: spread(F.cross_entropy(a, labels(b), reduction="none", axis=1), a),
    "bce": lambda a, b, p: F.binary_cross_entropy(probabilities(a), b.detach(), reduction="none"),
    "bce with logits": lambda a, b, p: F.binary_cross_entropy_with_logits(a, b.detach(), reduction="none"),
    "kl_div": lambda a, b, p: F.kl_div(a, b.detach(), "none"),
}
STEPS = EXACT | ALIASING | RELATIVE | ABSOLUTE
