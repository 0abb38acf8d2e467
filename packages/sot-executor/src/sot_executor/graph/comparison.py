"""Whether two results of a graph are the same but for rounding."""

from __future__ import annotations

import numpy as np
import paddle

# Relative to an element's size plus the typical size in its tensor, since sums cancel.
_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float16": 2e-2, "bfloat16": 5e-2}
_USUAL_TOLERANCE = 1e-3


def difference(expected: paddle.Tensor, found: paddle.Tensor) -> str | None:
    """How two tensors differ by more than rounding, if they do."""
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    dtype = str(expected.dtype).removeprefix("paddle.")
    want, got = ((x.astype("float32") if dtype == "bfloat16" else x).numpy() for x in (expected, found))
    if want.dtype.kind in "fc":
        finite = np.abs(want[np.isfinite(want)])
        tolerance = _TOLERANCES.get(dtype, _USUAL_TOLERANCE)
        typical = float(finite.mean(dtype="float64")) if finite.size else 0.0
        agree = np.isclose(got, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    else:
        agree = np.asarray(got == want)
    if agree.all():
        return None
    first = tuple(np.argwhere(~agree)[0].tolist())
    share = f"{np.count_nonzero(~agree)} of {agree.size} elements differ"
    return f"has {got[first]} at {list(first)}, not {want[first]} ({share})"
