"""The fused op behind `nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`."""

from __future__ import annotations

from collections.abc import Sequence

from sot_executor.graph import Sizes, Var
from sot_executor.ops.registry import shape_of
from sot_executor.ops.shape_rules import Shape, agree, at_least, require, shapes_in


@shape_of(
    "rnn",
    "x states weights lengths dropout_state p both_ways width hidden layers mode seed is_test",
    takes_uninitialised=True,  # `dropout_state` holds a generator's state, but only on a GPU
    writes=lambda x, dropout_state, is_test: [] if is_test and x.device == "cpu" else [dropout_state],
    fallible=lambda lengths: lengths is not None,
    random=lambda is_test: not is_test,
)
def rnn(
    s: Sizes, x: Var, states: Sequence[Var], lengths: Var | None, both_ways: bool, width: int, hidden: int, layers: int
) -> list[Shape | None]:
    steps, batch, _ = at_least(s, 1, x.shape)
    require(s.equal(x.shape[2], width) and (lengths is None or s.equal(lengths.shape[0], batch)))
    for state in states:
        agree(s, state.shape, [layers * (1 + both_ways), batch, hidden])
    return [(steps, batch, hidden * (1 + both_ways)), None, *shapes_in(states)]
