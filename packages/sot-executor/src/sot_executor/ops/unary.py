"""Mathematical functions of one tensor."""

from __future__ import annotations

from sot_executor.ops.registry import composite, define
from sot_executor.ops.shape_rules import like_x

define(
    """
    abs acos acosh angle asin asinh atan atanh bitwise_not ceil conj cos cosh digamma erf erfinv exp expm1 floor gammaln
    i0 i0e i1 i1e isfinite isinf isnan lgamma log log10 log1p log2 reciprocal rint rsqrt sign sin sinh sqrt square tan
    tanh trunc
    """,
    "x",
    like_x,
)
define("round", "x decimals=0", like_x)
define("logit", "x epsilon", like_x)
define("polygamma", "x order", like_x)
composite("signbit", "x;", like_x)
