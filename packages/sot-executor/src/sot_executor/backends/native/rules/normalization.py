"""Layer, group, instance and batch norm.

Each of Paddle's gradient kernels pairs the statistics that the forward pass saved with the tensors as they are now.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from sot_executor.backends.native.rules import eigen
from sot_executor.backends.native.rules.context import NOT_FLOAT, Context, Number, axis_of, need
from sot_executor.backends.native.rules.registry import Gradients, derives, lowers
from sot_kernels import Size, Value, ops, volume
from sot_kernels.autodiff import snapshot, sum_to

Layout: TypeAlias = Literal["NCHW", "NHWC"]

_LARGEST_LAYER_NORM_EPSILON = 0.001
_LARGEST_CANCELLATION = 512  # the ratio of a difference's terms to the difference: this loses nine bits


def _inverse_root(x: Value) -> Value:
    return 1 / ops.apply("sqrt", x)


def _eigen_inverse_root(x: Value) -> Value:
    return 1 / eigen.sqrt(x)


def _eigen_root_of_inverse(x: Value) -> Value:
    return eigen.sqrt(1 / x)


class _Statistics(NamedTuple):
    """Both tensors broadcast against the input."""

    mean: Value
    variance: Value
    epsilon: Value
    rsqrt: Callable[[Value], Value]  # the kernel's own spelling, which matters at infinity and for subnormals

    @property
    def factor(self) -> Value:
        return self.rsqrt(self.variance + self.epsilon)

    def normalized(self, x: Value) -> Value:
        return (x - self.mean) * self.factor


def _statistics(
    x: Value, axes: Sequence[int], epsilon: Value, rsqrt: Callable[[Value], Value] = _inverse_root
) -> _Statistics:
    centred = x - (mean := ops.mean(x, axes))
    return _Statistics(mean, ops.mean(centred * centred, axes), epsilon, rsqrt)


def _affine(normal: Value, scale: Value | None, bias: Value | None, shape: Sequence[Size]) -> Value:
    """`shape` aligns the scale and the bias with the input."""
    scaled = normal if scale is None else normal * ops.reshape(scale, shape)
    return scaled if bias is None else scaled + ops.reshape(bias, shape)


def _affine_grads(
    g: Value, normal: Value, scale: Value | None, bias: Value | None, shape: Sequence[Size]
) -> Mapping[Value, Value]:
    terms = [(scale, g * normal), (bias, g)]
    return {part: ops.reshape(sum_to(term, tuple(shape)), part.shape) for part, term in terms if part is not None}


def _input_grad(g: Value, normal: Value, axes: Sequence[int], statistics: _Statistics) -> Value:
    return (g - ops.mean(g, axes) - normal * ops.mean(g * normal, axes)) * statistics.factor


def _by_channel(x: Value, layout: Layout = "NCHW") -> list[Size]:
    """The shape that aligns a vector with the channels of `x`."""
    channels = axis_of(x, 1 if layout == "NCHW" else -1)
    return [size if axis == channels else 1 for axis, size in enumerate(x.shape)]


@lowers("layer_norm")
def layer_norm(
    context: Context, x: Value, scale: Value | None, bias: Value | None, epsilon: Number, first_axis: int
) -> Value:
    need(x.is_float, NOT_FLOAT)
    first, small = axis_of(x, first_axis), context.single(epsilon)
    context.require((small >= 0) & (small <= context.single(_LARGEST_LAYER_NORM_EPSILON)), epsilon)
    return _affine(_statistics(x, range(first, len(x.shape)), small).normalized(x), scale, bias, x.shape[first:])


@derives("layer_norm", keeps="x scale", forgets="scale")
def layer_norm_grad(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    epsilon: Number,
    first_axis: int,
) -> Gradients:
    first = axis_of(x, first_axis)
    axes, row = range(first, len(x.shape)), x.shape[first:]
    statistics = _statistics(snapshot(x), axes, context.single(epsilon))
    normal = statistics.normalized(x)
    by_x = _input_grad(_affine(g, scale, None, row), normal, axes, statistics)
    return {x: by_x, **_affine_grads(g, normal, scale, bias, row)}


@lowers("group_norm")
def group_norm(
    context: Context, x: Value, scale: Value, bias: Value, epsilon: Number, groups: int, layout: Literal["NCHW"]
) -> Value:
    grouped, axes, by_channel = _grouped(context, x, groups)
    mean, variance, small, _ = statistics = _statistics(grouped, axes, context.setting(epsilon))
    # Paddle subtracts the square of the mean from the mean of the squares. Where those overflow or nearly cancel,
    # its answer depends on the order of its sums.
    count = volume(grouped.shape[2:])
    squares, deviations = (mean * mean + variance) * count, (variance + small) * count
    context.checks.append(ops.everywhere(squares < deviations * _LARGEST_CANCELLATION))
    return ops.reshape(_affine(statistics.normalized(grouped), scale, bias, by_channel), x.shape)


@derives("group_norm", keeps="x scale bias out")
def group_norm_grad(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    scale: Value,
    bias: Value,
    epsilon: Number,
    groups: int,
    **others: object,
) -> Gradients:
    """Paddle recovers the normalized input from the result, so a scale of 0 gets no gradient."""
    grouped, axes, by_channel = _grouped(context, snapshot(x), groups)
    g, weight = ops.reshape(g, grouped.shape), ops.reshape(scale, by_channel)
    scaled = ops.reshape(out, grouped.shape) - ops.reshape(bias, by_channel)
    normal = scaled / ops.where(ops.equal(weight, 0), 1, weight)
    factor = _statistics(grouped, axes, context.setting(epsilon)).factor
    by_x = (g * weight - ops.mean(g * scaled, axes) * normal - ops.mean(g * weight, axes)) * factor
    return {x: ops.reshape(by_x, x.shape), **_affine_grads(g, normal, scale, bias, by_channel)}


def _grouped(context: Context, x: Value, groups: int) -> tuple[Value, range, Sequence[Size]]:
    """`x` with an axis for the groups, the axes within a group, and the shape of a vector over the channels."""
    batch, channels, *space = x.shape
    per_group = context.hint(channels) // groups
    grouped = ops.reshape(x, (batch, groups, per_group, *space))
    return grouped, range(2, len(grouped.shape)), (groups, per_group, *[1] * len(space))


@lowers("instance_norm")
def instance_norm(context: Context, x: Value, scale: Value | None, bias: Value | None, epsilon: Number) -> Value:
    need(len(x.shape) > 2, "its input has no axis after the channels")
    statistics = _statistics(x, range(2, len(x.shape)), context.single(epsilon), _eigen_inverse_root)
    return _affine(statistics.normalized(x), scale, bias, _by_channel(x))


@derives(
    "instance_norm",
    keeps="x scale",
    faulty=lambda _, wanted: ("scale" in wanted) != ("bias" in wanted) or "x" not in wanted,
)
def instance_norm_grad(
    context: Context, g: Value, out: Value, x: Value, scale: Value | None, bias: Value | None, epsilon: Number
) -> Gradients:
    axes, shape = range(2, len(x.shape)), _by_channel(x)
    statistics = _statistics(snapshot(x), axes, context.single(epsilon), _eigen_inverse_root)
    normal = statistics.normalized(x)
    by_x = _affine(_input_grad(g, normal, axes, statistics), scale, None, shape)
    return {x: by_x, **_affine_grads(g, normal, scale, bias, shape)}


@lowers("batch_norm")
def batch_norm(
    context: Context,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    is_test: bool,
    momentum: Number,
    epsilon: Number,
    layout: Layout,
    use_global_stats: bool,
    trainable_statistics: Literal[False],
) -> list[Value]:
    """The result, and in training mode the new running statistics."""
    shape, small = _by_channel(x, layout), context.single(epsilon)
    if is_test or use_global_stats:
        statistics = _Statistics(ops.reshape(mean, shape), ops.reshape(variance, shape), small, _eigen_inverse_root)
        running = [] if is_test else [mean, variance]
    else:
        axes, keep = _other_axes(x, layout), context.single(momentum)
        need(context.at_most(2, volume(x.shape[axis] for axis in axes)), "each channel has only one element")
        statistics = _statistics(x, axes, small, _eigen_root_of_inverse)
        pairs = [(mean, statistics.mean), (variance, statistics.variance)]
        running = [old * keep + ops.reshape(new, old.shape) * (1 - keep) for old, new in pairs]
    factor = _affine(statistics.factor, scale, None, shape)
    return [x * factor + _affine(-(statistics.mean * statistics.factor), scale, bias, shape), *running]


@derives(
    "batch_norm", keeps="x mean variance scale bias", faulty=lambda _, wanted: ("scale" in wanted) != ("bias" in wanted)
)
def batch_norm_grad(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    epsilon: Number,
    layout: Layout,
    **others: object,
) -> Gradients:
    axes, shape, small = _other_axes(x, layout), _by_channel(x, layout), context.single(epsilon)
    running = _Statistics(ops.reshape(mean, shape), ops.reshape(variance, shape), small, _eigen_inverse_root)
    is_frozen = others["is_test"] or others["use_global_stats"]
    statistics = running if is_frozen else _statistics(snapshot(x), axes, small, _eigen_root_of_inverse)
    normal = statistics.normalized(x)
    by_x = g * statistics.factor if is_frozen else _input_grad(g, normal, axes, statistics)
    return {x: _affine(by_x, scale, None, shape), **_affine_grads(g, normal, scale, bias, shape)}


def _other_axes(x: Value, layout: Layout) -> list[int]:
    channels = axis_of(x, 1 if layout == "NCHW" else -1)
    return [axis for axis in range(len(x.shape)) if axis != channels]
