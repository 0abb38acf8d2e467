"""Ops that draw from Paddle's generator."""

from __future__ import annotations

import functools

from sot_executor.graph import Size, Sizes, Var
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import Ints, Shape, at_least, given, like_x, require, single

_draws = functools.partial(define, random=True)
_creates = functools.partial(_draws, shape=given, symbolic=True)

_creates("uniform", "; shape dtype low high seed place", checks="low high seed")
_creates("gaussian", "; shape mean std seed dtype place", checks="mean std seed")
_creates("truncated_gaussian_random", "; shape mean std seed low high dtype place", checks="mean std seed low high")
_draws("randperm", "; count dtype place", lambda s, count: at_least(s, 1, [count]), symbolic=True)
_draws("gaussian_inplace uniform_inplace random gumbel_softmax", "x;", like_x)
_draws("exponential_", "x; rate", like_x, writes="x")
_draws("bernoulli poisson standard_gamma dirichlet binomial", "x", like_x, fallible=True)
_draws("top_p_sampling", "x", fallible=True)
_draws("rrelu", "x low high is_test", like_x, view=True)
define(
    "dropout",
    "x seed_tensor p is_test mode seed fix_seed",
    like_x,
    view=True,
    random=lambda is_test: is_test is not True,
)


@shape_of("randint", "; low high shape dtype place", symbolic=True, random=True)
def randint(s: Sizes, low: Size, high: Size, shape: Ints) -> Shape:
    require(s.less(low, high))
    return given(s, shape)


@shape_of("multinomial", "x; count replacement", symbolic=True, fallible=True, random=True)
def multinomial(s: Sizes, x: Var, count: Size) -> Shape:
    return (*x.shape[:-1], single(count))
