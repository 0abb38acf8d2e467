"""What each op does besides computing its result. An op with no row breaks the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sot_executor.ops.shapes import algebra, common, creation, indexing, layout, networks, reductions
from sot_executor.ops.shapes.algebra import signature
from sot_executor.ops.shapes.common import all_alike, broadcast, like_first, like_second, scalar

ANY = 99
GET_ITEM, SET_ITEM = "Tensor._getitem_dygraph", "Tensor._setitem_dygraph"


@dataclass(frozen=True, slots=True)
class Rule:
    shape: Callable[..., Any] | None = None  # without one, the op's sizes become static
    tensors: int = 1  # a tensor after this many arguments is a size that only data can tell
    values: tuple[int, ...] = ()  # but for those in these places
    sizes: bool = False  # ints may stay symbolic, and the op takes any number that `shape` lets through
    checks_numbers: bool = False  # unless this says that it may still refuse one
    view: bool = False  # a result may share an argument's storage
    writes: tuple[int, ...] = ()
    unversioned: bool = False  # it writes only data, and autograd does not notice
    fallible: bool = False  # it may raise on some data, or on sizes that `shape` does not check
    retypes: bool = False  # it changes a dtype in place, and fails halfway unless the tensor is contiguous
    random: bool = False
    gaps: bool = False  # a result may be None, and `shape` counts it all the same
    data_dependent: bool = False  # only data can tell the shape of a result


def _rows(names: str, shape: Callable[..., Any] | None = None, **facts: Any) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(shape, **facts))


def _signatures(rows: dict[str, str], **facts: Any) -> dict[str, Rule]:
    return {name: Rule(signature(text), ANY, **facts) for names, text in rows.items() for name in names.split()}


def _methods(names: str) -> str:
    return " ".join(f"Tensor.__{name}__" for name in names.split())


_UNARY = """
    abs acos acosh angle asin asinh assign atan atanh bitwise_not cast ceil celu conj cos cosh digamma elu erf erfinv
    exp expm1 flip floor gammaln gelu hardshrink hardsigmoid hardswish hardtanh i0 i0e i1 i1e isfinite isinf isnan
    leaky_relu lgamma log log10 log1p log2 log_softmax logical_not logit logsigmoid mish polygamma reciprocal relu
    relu6 rint round rsqrt selu sigmoid sign silu sin sinh softmax softplus softshrink softsign sqrt square stanh swish
    tan tanh tanh_shrink thresholded_relu trunc cumprod clip_by_norm reverse renorm increment zeros_like ones_like
    empty_like Tensor.clone
    """
_BINARY = """
    add subtract multiply maximum minimum fmax fmin atan2 heaviside copysign nextafter complex equal not_equal less_than
    less_equal greater_than greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift where lerp masked_fill
    """
# A layer's `act` argument names an op of Paddle's older API.
LEGACY_ACTIVATIONS = "relu relu6 leaky_relu sigmoid tanh softmax gelu swish silu mish hard_swish hard_sigmoid".split()
_OPERATORS = _methods("add radd sub rsub mul rmul div rdiv truediv rtruediv pow rpow eq ne lt le gt ge")
DIVISIONS = frozenset(
    f"divide floor_divide remainder trunc_divide elementwise_pow {_methods('floordiv rfloordiv mod rmod')}".split()
)

_ELEMENTWISE = {
    **_rows(_UNARY, like_first, tensors=ANY),
    **{f"legacy.{name}": Rule(like_first) for name in LEGACY_ACTIVATIONS},
    **_rows("scale pow full_like tril triu roll", like_first, tensors=ANY, sizes=True),
    **_rows("clip fill", like_first, tensors=ANY, sizes=True, checks_numbers=True),
    **_rows(_BINARY, broadcast, tensors=ANY),
    **_rows(" ".join([_OPERATORS, *DIVISIONS]), broadcast, tensors=ANY, sizes=True),
    **_rows("add_n isclose sigmoid_cross_entropy_with_logits huber_loss", all_alike, tensors=ANY),
}
_CREATION = {
    "full": Rule(creation.given, 0, values=(1,), sizes=True),
    **_rows("zeros ones empty", creation.given, tensors=0, sizes=True),
    **_rows("arange range_v2", creation.arange, tensors=0, sizes=True),
    "linspace": Rule(creation.spaced, 2, sizes=True),
    "logspace": Rule(creation.spaced, 2, values=(3,), sizes=True),
    "eye": Rule(creation.eye, 0, sizes=True),
    **_rows("tril_indices triu_indices assign_value", tensors=0),
    "Tensor": Rule(creation.from_array),
    **_rows("shape shape64", creation.one_for_each_axis),
    **_rows("numel is_empty", scalar),
}
_REDUCTIONS = {
    **_rows("mean max min amax amin prod any all logsumexp argmax argmin frobenius_norm", reductions.reduce),
    **_rows("var std variance", reductions.reduce_axes),
    **_rows("sum nansum", reductions.sum_),
    **_rows("cumsum logcumsumexp", reductions.cumulative),
    **_rows("argsort cummax cummin", common.twice_like_first),
    **_rows("mode max_with_index min_with_index", reductions.with_index),
    **_rows("median nanmedian", reductions.median),
    **_rows("mean_all l1_norm equal_all", scalar, tensors=ANY),
    "p_norm": Rule(reductions.p_norm),
    "topk": Rule(reductions.topk, sizes=True),
    "kthvalue": Rule(reductions.kth_value),
    "dist": Rule(reductions.distance, 2),
    "allclose": Rule(reductions.all_close, ANY),
    "reduce_as": Rule(reductions.reduce_as, 2),
    **_signatures({"squared_l2_norm": "*->1"}),
}
_VIEWS = {
    "reshape": Rule(layout.reshape, view=True, sizes=True),
    "flatten": Rule(layout.flatten, view=True),
    "transpose": Rule(layout.transpose, view=True),
    "squeeze": Rule(layout.squeeze, view=True),
    "unsqueeze": Rule(layout.unsqueeze, view=True),
    "expand": Rule(layout.expand, view=True, sizes=True),
    "expand_as": Rule(layout.expand_as, 2, view=True, sizes=True),
    "slice": Rule(indexing.slice_op, view=True, sizes=True),
    "strided_slice": Rule(indexing.strided_slice, view=True, sizes=True),
    "split": Rule(layout.split, view=True, sizes=True),
    "split_with_num": Rule(layout.split_evenly, view=True),
    "diagonal": Rule(layout.diagonal, view=True),
    "tensor_unfold": Rule(layout.windows, view=True),
    **_rows("unbind unstack", layout.unbind, view=True),
    **_rows("real imag share_data copy_to", like_first, view=True),
    **_rows("Tensor.detach Tensor.data Tensor.contiguous Tensor._copy_to", like_first, view=True),
    "Tensor._tensor_use_gpudnn": Rule(like_first, view=True),
    **_signatures({"as_real": "*->*2"}, view=True),
    GET_ITEM: Rule(indexing.get_item, ANY, view=True, sizes=True),
    # Whether these succeed depends on strides, which are not guarded.
    **_signatures({"as_complex": "*2->*"}, view=True, fallible=True),
    "as_strided": Rule(creation.given_second, view=True, sizes=True, fallible=True),
    "view_shape": Rule(layout.reshape, view=True, sizes=True, fallible=True),
    "view_dtype": Rule(like_first, view=True, fallible=True),
}
_COPIES = {
    "concat": Rule(layout.concat),
    "stack": Rule(layout.stack),
    "tile": Rule(layout.tile, sizes=True),
    "pad": Rule(layout.pad, values=(2,), sizes=True),
    "crop": Rule(layout.crop, sizes=True),
    "meshgrid": Rule(layout.meshgrid),
    "broadcast_tensors": Rule(layout.broadcast_all),
    "repeat_interleave": Rule(layout.repeat_interleave, sizes=True),
    "frame": Rule(layout.frame),
    "overlap_add": Rule(layout.overlap_add),
    "trace": Rule(layout.trace),
    "diag": Rule(layout.diag),
    "diag_embed": Rule(layout.diag_embed),
    "fill_diagonal": Rule(layout.fill_diagonal),
    "fill_diagonal_tensor": Rule(layout.fill_diagonal_tensor, 2),
    "set_value_with_tensor": Rule(indexing.set_value, 2, sizes=True),
    "set_value": Rule(),
    "searchsorted": Rule(indexing.search_sorted, 2),
}
_ALGEBRA = {
    **_rows("matmul Tensor.__matmul__", algebra.matmul, tensors=2),
    "Tensor.__rmatmul__": Rule(algebra.reflected_matmul, 2),
    **_rows("linear linear_v2", algebra.linear, tensors=3),
    **_rows("addmm baddbmm", algebra.add_product, tensors=3),
    "multi_dot": Rule(algebra.multi_dot),
    "einsum": Rule(algebra.einsum, view=True),
    "kron": Rule(layout.kron, 2),
    "cross": Rule(algebra.cross, 2),
    **_signatures({"bmm": "bmk,bkn->bmn", "dot": "*n,*n->*", "mv": "mn,n->m", "bilinear": "bm,bn,omn,1o->bo"}),
    "fft_c2c": Rule(algebra.complex_to_complex),
    "fft_r2c": Rule(algebra.real_to_complex),
    "fft_c2r": Rule(algebra.complex_to_real, sizes=True),
    "qr": Rule(algebra.qr, fallible=True),
    "svd": Rule(algebra.svd, fallible=True),
    **_signatures(
        {
            "cholesky inverse matrix_power": "*nn->*nn",
            "det": "*nn->*",
            "slogdet": "*nn->2*",
            "slogdet_v2": "*nn->*,*",
            "solve triangular_solve": "nn,n->n | *nn,*nm->*nm",
            "cholesky_solve lu_solve": "*nm,*nn,*n->*nm",
            "eig eigh": "*nn->*n,*nn",
            "eigvals eigvalsh": "*nn->*n",
            "svdvals": "*mn->*^",
            "lu": "*mn->*mn,*^,*",
            "lu_unpack": "*mn,*p->*mm,*m^,*^n",
            "matrix_rank": "*mn->*",
            "matrix_rank_tol matrix_rank_atol_rtol": "*mn,,->* | *mn,1,1->*",
        },
        fallible=True,
    ),
}
_NETWORKS = {
    **_rows("conv2d conv3d depthwise_conv2d", networks.conv, tensors=2),
    **_rows("depthwise_conv2d_bias depthwise_conv3d_bias", networks.conv_with_bias, tensors=3),
    **_rows(
        "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", networks.conv_transpose, tensors=2, sizes=True
    ),
    **_rows("pool2d pool3d lp_pool2d", networks.pool, sizes=True),
    **_rows("max_pool2d_with_index max_pool3d_with_index", networks.pool_with_index, sizes=True),
    **_rows(
        "linear_interp bilinear_interp trilinear_interp nearest_interp bicubic_interp interp_antialias",
        networks.interpolate,
        sizes=True,
    ),
    "pad3d": Rule(networks.pad3d, sizes=True),
    "unfold": Rule(networks.unfold),
    "fold": Rule(networks.fold, sizes=True),
    "pixel_shuffle": Rule(networks.pixel_shuffle),
    "pixel_unshuffle": Rule(networks.pixel_unshuffle),
    "channel_shuffle": Rule(networks.channel_shuffle),
    "temporal_shift": Rule(networks.temporal_shift),
    "maxout": Rule(networks.maxout),
    "swiglu": Rule(networks.swiglu, 2),
    "prelu": Rule(networks.prelu, 2),
    "affine_grid": Rule(networks.affine_grid, sizes=True),
    "grid_sample": Rule(networks.grid_sample, 2),
    "layer_norm": Rule(networks.layer_norm, 3),
    "rms_norm": Rule(networks.rms_norm, 2),
    "batch_norm": Rule(networks.channel_norm, 5, view=True, writes=(1, 2), unversioned=True),  # its running statistics
    **_rows("group_norm instance_norm", networks.channel_norm, tensors=3),
    "fused_softmax_mask_upper_triangle": Rule(signature("bhnn->bhnn")),
    "kldiv_loss": Rule(networks.kl_divergence, 2),
    "label_smooth": Rule(networks.label_smooth, 2),
    **_signatures({"log_loss": "n1,n1->n1"}),
    **_rows("spectral_norm prior_box affine_channel stft", tensors=ANY),
}
_CHECKED = {
    "embedding": Rule(indexing.embedding, 2),
    "one_hot": Rule(indexing.one_hot, sizes=True),
    **_rows("gather index_select", indexing.gather, tensors=2),
    "gather_nd": Rule(indexing.gather_nd, 2),
    **_rows("take_along_axis index_sample", like_second, tensors=2),
    **_rows(
        "scatter scatter_nd_add put_along_axis index_add index_put gather_tree shard_index", like_first, tensors=ANY
    ),
    "cross_entropy_with_softmax": Rule(networks.cross_entropy, 2),
    "nll_loss": Rule(networks.nll_loss, 3),
    **_rows("bce_loss gammaincc", all_alike, tensors=2),
    **_rows("unpool unpool3d", networks.unpool, tensors=2, sizes=True),
    **_rows("roi_align roi_pool", networks.regions, tensors=3),
    "deformable_conv": Rule(networks.deformable_conv, 4),
    "histogram": Rule(reductions.histogram, 2),
    "sequence_mask": Rule(indexing.one_hot, sizes=True),
    "send_u_recv": Rule(tensors=3),
    "send_ue_recv": Rule(tensors=4),
    **_signatures({"warpctc": "tbc,bl,b,b->b1", "warprnnt": "btuc,bl,b,b->b", "accuracy": "bk,bk,b1->,,"}),
    **_rows("multiplex box_coder box_clip psroi_pool yolo_box yolo_loss hsigmoid_loss send_uv", tensors=ANY),
}
_RANDOM = {
    **_rows("uniform gaussian truncated_gaussian_random", creation.given, tensors=0, sizes=True, checks_numbers=True),
    "randint": Rule(creation.randint, 0, sizes=True),
    "randperm": Rule(creation.randperm, 0, sizes=True),
    **_rows("dropout rrelu", like_first, tensors=ANY, view=True),
    **_rows("gumbel_softmax gaussian_inplace uniform_inplace exponential random", like_first),
    **_rows("bernoulli poisson standard_gamma dirichlet binomial", like_first, tensors=ANY, fallible=True),
    "multinomial": Rule(creation.multinomial, sizes=True, fallible=True),
    **_rows("fractional_max_pool2d fractional_max_pool3d", networks.fractional_pool, fallible=True),
    "top_p_sampling": Rule(tensors=ANY, fallible=True),
    "rnn": Rule(networks.rnn, ANY, view=True, writes=(4,)),  # on a GPU it keeps a generator's state in a tensor
}
_ON_OBJECTS = {
    SET_ITEM: Rule(indexing.set_item, ANY, sizes=True, writes=(0,)),
    "Tensor.copy_": Rule(all_alike, 2, view=True, writes=(0,)),
    "assign_out_": Rule(like_first, 2, writes=(1,)),
    "full_": Rule(creation.given_second, values=(2,), sizes=True, writes=(0,)),
    "assign_value_": Rule(writes=(0,)),
    "where_": Rule(common.where_in_place, ANY, writes=(1,)),
    "Tensor.detach_": Rule(like_first),
    "Tensor.stop_gradient": Rule(common.nothing),
    "expect": Rule(common.nothing, fallible=True),
    "grad": Rule(common.each_of_first, ANY, gaps=True),
    "backward": Rule(common.each_of_first, ANY, writes=(2,), unversioned=True, gaps=True),
    "clear_gradient": Rule(common.nothing, ANY, writes=(1,), unversioned=True),
    "py_layer": Rule(common.each_of_first, ANY, view=True, fallible=True),
}
_OPTIMIZERS = {
    "sgd_": (0, 3),
    "momentum_ merged_momentum_": (0, 2, 4),
    "adam_ adamw_ merged_adam_": (0, 3, 4, 5, 6, 7, 8),
    "adadelta_ adagrad_ adamax_ asgd_ lamb_ nadam_ radam_ rmsprop_ rprop_": tuple(range(10)),  # or fewer
}
_DATA_DEPENDENT = """
    nonzero masked_select unique unique_consecutive nms bincount repeat_interleave_with_tensor_index multiclass_nms3
    matrix_nms generate_proposals distribute_fpn_proposals segment_pool lstsq
    """
# Functions that Paddle writes in Python, and that look at data, or call NumPy, only in ways that leave the
# type and shape of their results alone. A graph holds each as one op.
COMPOSITES = {
    **_rows("paddle.gcd paddle.lcm paddle.gammainc paddle.gammaincc", broadcast, tensors=ANY),
    **_rows("paddle.masked_scatter paddle.scatter_add paddle.scatter_reduce", like_first, tensors=ANY),
    **_rows("paddle.linalg.matrix_exp paddle.signbit", like_first),
    "paddle.tensordot": Rule(algebra.tensordot, 2),
    "paddle.einsum": Rule(algebra.contract, ANY, view=True),
    "paddle.assign": Rule(like_first),
    "paddle.to_tensor": Rule(creation.from_tensors),
    "paddle.metric.accuracy": Rule(scalar, 2),
    "paddle.Tensor._to": Rule(like_first, view=True),
    **_rows(
        "paddle.nn.functional.gaussian_nll_loss paddle.nn.functional.multi_label_margin_loss "
        "paddle.nn.functional.triplet_margin_with_distance_loss",
        networks.reduced_loss,
        tensors=ANY,
    ),
}


_RETYPING = """
    cast equal not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_xor logical_not
    """.split()


def _in_place(name: str, rule: Rule) -> Rule:
    shape = common.in_place if rule.shape is broadcast else rule.shape
    return replace(rule, shape=shape, writes=(0, *rule.writes), retypes=name in _RETYPING)


_PURE = {
    **_ELEMENTWISE,
    **_CREATION,
    **_REDUCTIONS,
    **_VIEWS,
    **_COPIES,
    **_ALGEBRA,
    **_NETWORKS,
    **{name: replace(rule, fallible=True) for name, rule in (_CHECKED | COMPOSITES).items()},
    **{name: replace(rule, random=True) for name, rule in _RANDOM.items()},
    **_rows(_DATA_DEPENDENT, data_dependent=True),
}
RULES: dict[str, Rule] = {
    **{f"{name}_": _in_place(name, rule) for name, rule in _PURE.items() if name.isidentifier()},
    **_PURE,
    **_ON_OBJECTS,
    **{
        name: Rule(tensors=ANY, writes=writes, unversioned=True)
        for names, writes in _OPTIMIZERS.items()
        for name in names.split()
    },
}
