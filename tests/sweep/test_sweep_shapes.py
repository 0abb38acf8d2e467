"""A translation that is made at one size is right at every size that its guards accept."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sot

small = st.integers(1, 3)
sizes = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6)), min_size=4, max_size=5)
number = st.sampled_from("0 1 2 3 5 -1 -2 -4 n m m-1 n-m m//2 -m".split())
bound = st.just("") | number
basic = number | st.just("None") | st.builds("{}:{}:{}".format, bound, bound, st.sampled_from(["", "2", "-1", "-2"]))
advanced = st.sampled_from(["rows*0", "label*0", "ids*0", "[0]", "(rows*0)[:,None]", "0", ":", ":", "None", "..."])
axis = st.integers(-3, 2)
shape = st.lists(st.sampled_from("-1 0 1 2 4 n m n*m 2*m".split()), min_size=1, max_size=4).map(",".join)
tensor = st.sampled_from("x v u col k s tok vec spd heads tok[:,1:]".split())


def index(items):
    return st.lists(items, min_size=1, max_size=3).map(",".join)


def one_of(words):
    return st.sampled_from(words.split())


def template(text, *parts):
    return st.builds(text.format, *parts)


padding = st.integers(0, 2) | one_of("'SAME' 'VALID' [1,0] [0,1,2,0]")
FAMILIES = {
    "slices": template("tok[{}]", index(basic)),
    "arrays as indices": template("heads[{}]", index(advanced)),
    "assignments": template("put(tok * 1, at[{}], {})", index(basic), tensor | st.just("1.0")),
    "broadcasting": template("paddle.{}({}, {})", one_of("add matmul maximum kron dist expand_as"), tensor, tensor),
    "shapes": template("paddle.{}({}, [{}])", one_of("reshape expand tile"), tensor, shape),
    "joins": template("paddle.{}([{}, {}], {})", one_of("concat stack"), tensor, tensor, axis),
    "cuts": template("paddle.split(tok, {}, {})", small | template("[{}, -1]", number), axis),
    "axes": template(
        "paddle.{}({}, axis={})", one_of("sum max argmax squeeze unsqueeze cumsum logsumexp median flip"), tensor, axis
    ),
    "selections": template("paddle.topk(tok, {}, {})", number, axis),
    "ranges": template("paddle.arange({}, {}, {})", number, number, one_of("1 2 -1 -3")),
    "diagonals": template("paddle.{}({}, {})", one_of("diag diagonal diag_embed trace tril"), tensor, axis),
    "contractions": template(
        "paddle.einsum('{}', {}, {})", one_of("ij,jk ij,ij->j ij,kj->ki ...i,...i i,ij->j ii,ij"), tensor, tensor
    ),
    "convolutions": template(
        "F.{}(img[:, :, 3:], w2, stride={}, padding={}, dilation={})",
        *(one_of("conv2d conv2d_transpose"), small, padding, st.integers(1, 2)),
    ),
    "pooling": template(
        "F.{}(img[:, :, 3:], {}, {}, {}, ceil_mode={})",
        one_of("max_pool2d avg_pool2d"),
        small,
        small,
        padding,
        st.booleans(),
    ),
    "padding": template(
        "F.pad(img[:, :, 4:], [1, 0, {}, {}], '{}')", small, small | st.just("n"), one_of("constant reflect replicate")
    ),
    "resampling": template(
        "F.interpolate(img, scale_factor={}, mode='{}')", one_of("0.3 0.5 0.7 1.1 2 2.5"), one_of("nearest bilinear")
    ),
    "sizes in tensors": template(
        "x.tile([1, (paddle.shape(x)[{}] {} {}).astype('int32')])", st.integers(-2, 1), one_of("+ - * // %"), small
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=150 if os.environ.get("SWEEP_THOROUGH") else 12)
@given(data=st.data())
def test_every_accepted_size(compare, family, data):
    comparison = compare(data.draw(FAMILIES[family]), dynamic=True)
    for n, m in data.draw(sizes):
        comparison.call(n, m)


# Sizes that are equal at first, change order, and pass each bound and window from either side.
UNSETTLING = [(4, 4), (5, 5), (7, 3), (2, 9), (6, 6), (9, 2)]


@pytest.mark.parametrize(
    "case",
    [
        "x[:, :5] * 2, x[-4:], x[1:6, :7:2], x[:, -5:-1], x[:, :n], x[-m:], put(y, at[-4:, :5], 0.0)",
        "paddle.slice(x, [0, 1], [-4, 0], [2**31 - 1, 5]), paddle.strided_slice(x, [1], [0], [5], [2])",
        "F.avg_pool2d(img[:, :, 4:], (3, 2)), F.max_pool2d(img[:, :, 4:], 4), F.conv2d(img[:, :, 4:], w2, stride=2)",
        "F.avg_pool2d(img, 2, 2, 1, ceil_mode=True), F.max_pool2d(img, 2, 2, 1, ceil_mode=True, return_mask=True)",
        "F.conv2d_transpose(img, w2, stride=2, padding='SAME'), F.pad(img, [0, 5 - m, -1, 0])",
        "F.interpolate(img, scale_factor=0.7), F.interpolate(img, scale_factor=1 + rate)",
        "paddle.tril_indices(n, m, -1), paddle.triu_indices(n, m, 1), paddle.crop(x, [-1, 2], [1, 0])",
        "signal.frame(seq.T, 4, 2, 0), signal.overlap_add(seq, 2, 0), F.gaussian_nll_loss(x, y, p, reduction='none')",
        "paddle.geometric.send_ue_recv(x, y[:2], rows, rows, out_size=n + 1)",
        "paddle.vision.ops.prior_box(img, img, [2.0, 3.0], [4.0, 5.0], [2.0, 0.5, 3.0], flip=True)",
        "paddle.vision.ops.yolo_box(img.tile([1, 3, 1, 1]), paddle.full([n, 2], 64, 'int32'), [1, 2, 3, 4], 1, 0.1, 8)",
        "paddle.vision.ops.box_coder(vec, vec2, tok[0])",
        "paddle.vision.ops.box_coder(tok[0], tok[0], tok, 'decode_center_size')",
    ],
)
def test_no_needless_guard(compare, case):
    comparison = compare(case, fullgraph=True)
    assert all(comparison.call(*sizes) for sizes in UNSETTLING)
    assert sot.stats().translations == 2
