"""What each op does besides computing its result. An op with no row breaks the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sot_executor.ops import shapes

ANY = 99
GET_ITEM, SET_ITEM = "Tensor._getitem_dygraph", "Tensor._setitem_dygraph"


@dataclass(frozen=True, slots=True)
class Rule:
    shape: Callable[..., Any] | None = None  # without one, the op's sizes become static
    tensors: int = 1  # a tensor after this many arguments is a size that only data can tell
    sizes: bool = False  # int arguments may stay symbolic
    view: bool = False  # the result may share the first argument's storage
    writes: tuple[int, ...] = ()
    fallible: bool = False
    random: bool = False
    data_dependent: bool = False

    @property
    def takes_sizes(self) -> bool:
        """Whether an argument can steer the shape of the result."""
        return self.shape is not shapes.like_first and self.tensors != ANY


def _rows(names: str, **facts: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(**facts))


def _methods(names: str) -> str:
    return " ".join(f"Tensor.__{name}__" for name in names.split())


_UNARY = """
    abs acos acosh angle asin asinh assign atan atanh bitwise_not cast ceil celu conj cos cosh digamma elu erf erfinv
    exp expm1 flip floor gammaln gelu hardshrink hardsigmoid hardswish hardtanh i0 i0e i1 i1e imag isfinite isinf isnan
    leaky_relu lgamma log log10 log1p log2 log_softmax logical_not logit logsigmoid mish polygamma real reciprocal relu
    relu6 rint round rsqrt selu sigmoid sign silu sin sinh softmax softplus softshrink softsign sqrt square stanh swish
    tan tanh tanh_shrink thresholded_relu trunc cumprod clip_by_norm copy_to Tensor.clone Tensor._copy_to
    """
_BINARY = """
    add subtract multiply maximum minimum fmax fmin atan2 heaviside copysign nextafter complex equal not_equal less_than
    less_equal greater_than greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift isclose where lerp
    """
DIVISIONS = frozenset(
    f"divide floor_divide remainder trunc_divide elementwise_pow {_methods('floordiv rfloordiv mod rmod')}".split()
)

RULES: dict[str, Rule] = {
    # Elementwise
    **_rows(_UNARY, shape=shapes.like_first),
    **_rows("scale pow clip full_like tril triu roll fill", shape=shapes.like_first, tensors=ANY, sizes=True),
    **_rows("zeros_like ones_like empty_like label_smooth", shape=shapes.like_first, tensors=ANY),
    **_rows(f"{_BINARY} masked_fill", shape=shapes.broadcast, tensors=ANY),
    **_rows(
        _methods("add radd sub rsub mul rmul div rdiv truediv rtruediv pow rpow eq ne lt le gt ge"),
        shape=shapes.broadcast,
        tensors=ANY,
        sizes=True,
    ),
    **_rows(" ".join(DIVISIONS), shape=shapes.broadcast, tensors=ANY, sizes=True),
    **_rows("sigmoid_cross_entropy_with_logits log_loss huber_loss", shape=shapes.all_like_first, tensors=ANY),
    "add_n": Rule(shapes.add_n),
    # Creation
    **_rows("full zeros ones empty", shape=shapes.given, tensors=0, sizes=True),
    **_rows("eye linspace logspace tril_indices triu_indices assign_value", tensors=0),
    **_rows("arange range_v2", shape=shapes.arange, tensors=0, sizes=True),
    "Tensor": Rule(shapes.from_array),
    **_rows("shape shape64", shape=shapes.one_for_each_axis),
    **_rows("numel is_empty", shape=shapes.scalar),
    # Reductions
    **_rows("mean max min amax amin prod any all logsumexp", shape=shapes.reduce),
    **_rows("sum nansum", shape=shapes.sum_),
    **_rows("argmax argmin", shape=shapes.arg_reduce),
    **_rows("cumsum logcumsumexp", shape=shapes.cumulative),
    **_rows("argsort cummax cummin", shape=shapes.twice_like_first),
    "mean_all": Rule(shapes.scalar),
    "p_norm": Rule(shapes.p_norm),
    "topk": Rule(shapes.topk),
    **_rows("var std variance frobenius_norm l1_norm squared_l2_norm kthvalue mode median nanmedian trace renorm"),
    **_rows("max_with_index min_with_index"),
    **_rows("dist allclose equal_all", tensors=ANY),
    # Views and copies
    **_rows("reshape", shape=shapes.reshape, view=True, sizes=True),
    "flatten": Rule(shapes.flatten, view=True),
    "transpose": Rule(shapes.transpose, view=True),
    "squeeze": Rule(shapes.squeeze, view=True),
    "unsqueeze": Rule(shapes.unsqueeze, view=True),
    "expand": Rule(shapes.expand, view=True, sizes=True),
    "slice": Rule(shapes.slice_op, view=True, sizes=True),
    "split": Rule(shapes.split, view=True, sizes=True),
    "split_with_num": Rule(shapes.split_evenly, view=True),
    **_rows("unbind unstack", shape=shapes.unbind, view=True),
    **_rows("Tensor.detach Tensor.contiguous real imag share_data", shape=shapes.like_first, view=True),
    **_rows("strided_slice diagonal as_complex as_real tensor_unfold", view=True),
    **_rows("as_strided view_shape view_dtype", view=True, fallible=True),
    **_rows("expand_as", view=True, tensors=2),
    GET_ITEM: Rule(shapes.get_item, tensors=ANY, view=True, sizes=True),
    "concat": Rule(shapes.concat),
    "stack": Rule(shapes.stack),
    "tile": Rule(shapes.tile, sizes=True),
    "pad": Rule(shapes.pad, sizes=True),
    **_rows("pad3d crop meshgrid broadcast_tensors diag diag_embed repeat_interleave fill_diagonal frame overlap_add"),
    **_rows("pixel_shuffle pixel_unshuffle channel_shuffle temporal_shift unfold fold maxout fft_c2c fft_c2r fft_r2c"),
    # Products
    **_rows("matmul bmm Tensor.__matmul__", shape=shapes.matmul, tensors=2),
    "linear": Rule(shapes.linear, tensors=3),
    **_rows("linear_v2 addmm baddbmm dot mv kron cross bilinear einsum multi_dot Tensor.__rmatmul__", tensors=ANY),
    # Networks
    **_rows("conv2d conv3d depthwise_conv2d", shape=shapes.conv, tensors=2),
    **_rows("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", tensors=2),
    **_rows("depthwise_conv2d_bias depthwise_conv3d_bias deformable_conv", tensors=4),
    **_rows("pool2d pool3d", shape=shapes.pool),
    **_rows("lp_pool2d max_pool2d_with_index max_pool3d_with_index affine_grid"),
    **_rows("linear_interp bilinear_interp trilinear_interp nearest_interp bicubic_interp interp_antialias"),
    "layer_norm": Rule(shapes.layer_norm, tensors=3),
    "batch_norm": Rule(shapes.channel_norm, tensors=5, writes=(1, 2)),  # the running statistics, despite its name
    **_rows("group_norm instance_norm", shape=shapes.channel_norm, tensors=3),
    **_rows("rms_norm prelu swiglu grid_sample kldiv_loss fill_diagonal_tensor searchsorted", tensors=ANY),
    # Ops that check their data
    "embedding": Rule(shapes.embedding, tensors=2, fallible=True),
    "one_hot": Rule(shapes.one_hot, fallible=True),
    **_rows("gather index_select", shape=shapes.gather, tensors=2, fallible=True),
    **_rows("take_along_axis index_sample", shape=shapes.like_second, tensors=2, fallible=True),
    "cross_entropy_with_softmax": Rule(shapes.cross_entropy, tensors=2, fallible=True),
    "bce_loss": Rule(shapes.all_like_first, tensors=2, fallible=True),
    **_rows(
        "scatter scatter_nd_add put_along_axis index_add index_put", shape=shapes.like_first, tensors=ANY, fallible=True
    ),
    **_rows(
        "gather_nd nll_loss multiplex accuracy gather_tree warpctc roi_align roi_pool box_coder",
        tensors=ANY,
        fallible=True,
    ),
    **_rows(
        "cholesky cholesky_solve det slogdet inverse solve triangular_solve matrix_power", tensors=ANY, fallible=True
    ),
    **_rows(
        "eig eigh eigvals eigvalsh qr svd svdvals lu lu_unpack lu_solve matrix_rank gammaincc",
        tensors=ANY,
        fallible=True,
    ),
    **_rows("unpool unpool3d histogram", tensors=2, fallible=True),
    # Random numbers
    **_rows("uniform gaussian truncated_gaussian_random", shape=shapes.given, tensors=0, sizes=True, random=True),
    "randint": Rule(shapes.randint, tensors=0, sizes=True, random=True),
    "randperm": Rule(tensors=0, random=True),
    **_rows("dropout rrelu gumbel_softmax gaussian_inplace uniform_inplace", shape=shapes.like_first, random=True),
    **_rows("bernoulli poisson standard_gamma dirichlet", shape=shapes.like_first, random=True, fallible=True),
    "multinomial": Rule(random=True, fallible=True),
    "rnn": Rule(tensors=ANY, random=True, fallible=True),
    # Writes that are not named after a pure op
    SET_ITEM: Rule(shapes.set_item, tensors=ANY, sizes=True, writes=(0,)),
    "Tensor.copy_": Rule(tensors=2, writes=(0,)),
    **_rows("assign_out_", tensors=2, writes=(1,)),
    **_rows("full_ increment_ assign_value_", writes=(0,)),
    "exponential_": Rule(shapes.like_first, writes=(0,), random=True),
    # Ops on a tensor as an object
    "Tensor.stop_gradient": Rule(shapes.nothing),
    "expect": Rule(shapes.nothing, fallible=True),
    "py_layer": Rule(tensors=ANY, view=True, fallible=True),
    # Ops whose results have shapes that only data can tell
    **_rows(
        "nonzero masked_select unique unique_consecutive nms bincount repeat_interleave_with_tensor_index "
        "sequence_mask multiclass_nms3 matrix_nms generate_proposals distribute_fpn_proposals segment_pool lstsq",
        data_dependent=True,
    ),
}


def _in_place(rule: Rule) -> Rule:
    return replace(
        rule, writes=(0, *rule.writes), shape=shapes.in_place if rule.shape is shapes.broadcast else rule.shape
    )


RULES = {**{f"{name}_": _in_place(rule) for name, rule in RULES.items() if name.islower()}, **RULES}
RULES["where_"] = replace(RULES["where"], writes=(1,), shape=None)
