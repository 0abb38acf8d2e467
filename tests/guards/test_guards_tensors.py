import weakref

import numpy as np
import pytest

from sot_guards import (
    Argument,
    CachePolicy,
    CustomCode,
    Dimension,
    Equals,
    OpcodeExecutorCache,
    TensorIs,
    TensorProbe,
    Translation,
    first_failure,
)

X = Argument(0, "x")
NUMPY = TensorProbe(lambda array: (array.dtype, array.shape, "cpu"))


def test_dtype_rank_and_fixed_sizes_must_agree(accepts):
    guard = TensorIs.like(X, NUMPY, np.ones((2, 3)), (None, 3))
    assert accepts([guard], np.ones((7, 3)))
    for other in np.ones((2, 4)), np.ones(3), np.ones((2, 3, 1)), np.ones((2, 3), "int8"), "no tensor":
        assert not accepts([guard], other)
    assert not accepts([TensorIs(X, NUMPY, np.dtype(float), (1,), "gpu")], np.ones(1))


def test_a_failure_shows_both_tensors():
    failure = first_failure([TensorIs.like(X, NUMPY, np.ones((2, 3)), (None, 3))], print, [np.ones(4, "int8")])
    assert str(failure) == "x: float64[?, 3] on cpu (expected float64[?, 3] on cpu, found int8[4] on cpu)"


def test_the_example_is_not_kept():
    example = np.ones(2)
    guard, reference = TensorIs.like(X, NUMPY, example, (2,)), weakref.ref(example)
    del example
    assert (reference(), guard.shape) == (None, (2,))


def test_guards_on_tensors_and_sizes_are_never_skipped():
    def translate(request):
        (array,) = request.args
        guards = [TensorIs.like(X, NUMPY, array, (None,)), Equals(Dimension(X, 0, NUMPY), len(array))]
        return Translation(guards, CustomCode(lambda: (array.dtype, len(array)), ()))

    fast = OpcodeExecutorCache(translate, policy=lambda: CachePolicy(skip_guards_after=0)).dispatcher(lambda x: x)
    for array in np.ones(2), np.ones(2), np.ones(3), np.ones(3, "int8"):
        assert fast(array) == (array.dtype, len(array))


def test_only_an_exchange_capsule_is_taken():
    with pytest.raises(TypeError, match="dlpack_exchange_api"):
        TensorProbe(NUMPY.describe, np.ones(1).__dlpack__())


@pytest.fixture(scope="module")
def paddle():
    paddle = pytest.importorskip("paddle")
    if not hasattr(paddle.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this Paddle has no DLPack C exchange API")
    return paddle


@pytest.fixture
def described():
    return []


@pytest.fixture
def probe(paddle, described):
    def describe(tensor):
        described.append(id(tensor))
        return tensor.dtype, tensor.shape, str(tensor.place)

    return TensorProbe(describe, paddle.Tensor.__dlpack_c_exchange_api__, exportable=paddle.Tensor.is_dense)


def dense_tensors(paddle):
    """No two have the same dtype and shape."""
    dtypes = ["bool", "uint8", "int8", "int32", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
    return [
        *(paddle.ones([2, 3]).astype(dtype) for dtype in dtypes),
        *(paddle.ones(shape) for shape in ([], [1], [0], [0, 3])),
        paddle.ones([2, 3]).T,
        paddle.ones([4, 6])[::2, 1],
    ]


def test_dense_paddle_tensors_match_only_their_like(paddle, probe, accepts, capfd):
    candidates = dense_tensors(paddle)
    for i, example in enumerate(dense_tensors(paddle)):
        guard = TensorIs.like(X, probe, example, example.shape)
        assert [j for j, tensor in enumerate(candidates) if accepts([guard], tensor)] == [i]
    assert capfd.readouterr() == ("", "")


def test_guards_outlast_a_change_of_api(paddle, probe, accepts):
    guard = TensorIs.like(X, probe, paddle.ones([2, 3]), (2, 3))
    with pytest.raises(TypeError, match="dlpack_exchange_api"):
        probe.use(np.ones(1).__dlpack__())
    probe.use(paddle.Tensor.__dlpack_c_exchange_api__)
    assert accepts([guard], paddle.zeros([2, 3])) and not accepts([guard], paddle.zeros([3, 2]))


def test_dense_paddle_tensors_are_checked_in_c(paddle, probe, described, in_c):
    guard = TensorIs.like(X, probe, paddle.ones([2, 3]), (None, 3))
    assert guard == TensorIs.like(X, probe, paddle.ones([4, 3]), (None, 3))
    described.clear()
    assert in_c([guard], [Dimension(X, 0, probe), Dimension(X, -1, probe)], [paddle.ones([5, 3])]) == (5, 3)
    assert in_c([guard], [Dimension(X, 2, probe)], [paddle.ones([5, 3])]) is None
    assert in_c([guard], [], ["no tensor"]) is None
    assert not described


@pytest.mark.parametrize("release", ["_clear_data", "_clear", "_clear_dataptr"])
def test_a_paddle_tensor_without_storage_misses(paddle, probe, accepts, capfd, release):
    tensor = paddle.ones([2, 3])
    guard = TensorIs.like(X, probe, tensor, (2, 3))
    getattr(tensor, release)()
    assert not accepts([guard], tensor)
    assert capfd.readouterr() == ("", "")


def test_a_lazy_parameter_misses(paddle, probe, accepts):
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(2, 3).weight
    assert not accepts([TensorIs.like(X, probe, paddle.ones([2, 3]), (2, 3))], lazy)


def test_sparse_and_dense_never_stand_in_for_each_other(paddle, probe, accepts, in_c, capfd):
    dense = paddle.ones([2, 3])
    for sparse in dense.to_sparse_coo(2), dense.to_sparse_csr():
        like_dense, like_sparse = (TensorIs.like(X, probe, example, (None, 3)) for example in (dense, sparse))
        assert not accepts([like_dense], sparse)
        assert not accepts([like_sparse], dense)
        assert in_c([like_sparse], [Dimension(X, 0, probe)], [sparse]) == (2,)
        assert "another kind of storage" in first_failure([like_dense], print, [sparse]).found
    assert capfd.readouterr() == ("", "")
