"""What a decoding loop does with its logits is compiled, and draws what eager code draws."""

import math

import numpy as np
import paddle
import pytest

import sot


def seeded(make):
    def arguments():
        made = make()
        paddle.seed(3)
        return made

    return arguments


def weights(*shape, dtype="float32"):
    numbers = np.random.default_rng(0)
    return paddle.to_tensor(numbers.random(shape) * (numbers.random(shape) < 0.3), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "count"), [((400, 30), 1), ((6000,), 1), ((40, 5000), 5)])
def test_multinomial_draws_what_paddle_draws(compiled, dtype, shape, count):
    subject = compiled(lambda x: (paddle.multinomial(x * 2, count, count > 1) + 1, paddle.rand([2])), dynamic=False)
    assert subject.check(seeded(lambda: [weights(*shape, dtype=dtype)])) == 1
    assert "multinomial" not in subject.replayed


@pytest.mark.parametrize("row", [[0, 0, 0], [1, -1, 1], [1, math.nan, 1], [1, math.inf, 1], [3e38, 3e38, 1]])
def test_weights_that_are_no_distribution_get_paddles_answer_and_stream(row):
    def outcome(function, x):
        paddle.seed(1)
        try:
            result = function(x).tolist()
        except ValueError as error:
            result = str(error)
        return result, paddle.rand([2]).tolist()

    def sample(x):
        return paddle.multinomial(x + 0)

    fast, good = sot.symbolic_translate(sample), paddle.ones([2, 3])
    for x in (good, good, paddle.to_tensor([[1, 2, 3], row], "float32"), good):
        assert outcome(fast, x) == outcome(sample, x)


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("rest", [(), (37,)])
def test_scatter_with_repeated_and_negative_indices(compiled, overwrite, rest):
    index = np.random.default_rng(0).integers(-9, 9, 41)

    def scattered(x, index, part):
        return paddle.scatter(x, index, part, overwrite), x.scatter_(index[:, None], part * 2, overwrite)

    subject = compiled(scattered)
    assert subject.check(lambda: [weights(30, *rest) + 1, paddle.to_tensor(index), weights(41, *rest)]) == 1
    assert subject.replayed == []


def test_a_number_becomes_a_tensor_inside_the_region(compiled):
    def constants(x, n):
        given = [(n, None), (n, x.dtype), (-7, "int32"), (0.1, None), (0.1, "float64"), (-math.inf, "float64")]
        return [paddle.to_tensor(*pair) for pair in given], paddle.where(x > 0, 0.0, paddle.finfo(x.dtype).min)

    subject = compiled(constants)
    for n in (3, 4, 2**24 + 1):
        assert subject.check(lambda n=n: [weights(5), n]) == 1
    assert subject.replayed == []
    subject.check(lambda: [weights(5), 2**60 + 2**36 + 1])


def test_numbers_that_full_would_change_keep_their_meaning(compiled):
    given = [(-0.0, None), (math.nan, None), (2.7, "int64"), (2**31 + 5, "int32"), (True, None), (1.5, "float16")]
    compiled(lambda: [paddle.to_tensor(*pair) for pair in given]).check(list)


def test_the_tensor_of_a_number_is_new_in_each_call():
    fast = sot.symbolic_translate(lambda: paddle.to_tensor(1.0))
    made = [fast().add_(paddle.ones([])) for _ in range(4)]
    assert [x.item() for x in made] == [2] * 4
    assert len({x.name for x in made}) == 4


@pytest.mark.parametrize("descending", [True, False])
def test_a_sort_of_probabilities_that_are_nearly_all_zero(compiled, descending):
    subject = compiled(lambda x: (x.argsort(descending=descending), x.topk(min(40, x.shape[1]))), dynamic=True)
    for length in (17, 18, 50, 333, 2000):
        assert subject.check(lambda n=length: [paddle.nn.functional.relu(weights(3, n) - 0.95)]) == 1


def test_beam_search_reorders_the_cache_natively(compiled):
    def reorder(past, beams):
        return [paddle.index_select(x, beams) for x in past]

    subject = compiled(reorder)
    assert subject.check(lambda: [[weights(4, 9, 2, 16) for _ in "kv"], paddle.to_tensor([2, 2, 0, 1])]) == 1
