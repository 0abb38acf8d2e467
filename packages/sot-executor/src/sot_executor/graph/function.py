"""The graph: the calls into Paddle's C core that a translation made, in their order.

What a backend may rely on, because guards have checked it:

- Each input has the dtype, device, shape and `stop_gradient` of its `Var`, and so has each result.
  Strides are not guarded, and inputs may overlap in memory or be the same tensor.
- Sizes that an op needs to agree do agree, even where they are spelt as different polynomials.
  A symbolic size may be 1, but it never broadcasts: a size that does is the int 1.
- Every op that can fail on data comes before the first write to an input's storage, but for running
  statistics, which the caller can put back. If the callable raises, the caller therefore starts again
  in the interpreter, where Paddle raises its own error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sot_executor.graph.ir import Input, Node, Var
from sot_executor.graph.printer import format_graph
from sot_executor.graph.replay import compile_replay


@dataclass(eq=False)
class FunctionGraph:
    """A straight-line program. Calling it takes `inputs` in order and returns `outputs` as a tuple.

    Every symbol that a shape or an argument mentions is among the inputs, or a node has defined it by then.
    """

    inputs: list[Input]
    nodes: list[Node]
    outputs: list[Var]
    name: str = "graph"
    is_recomputed: bool = False  # it is all the tensor work of a function that was given to `recompute`

    @cached_property
    def replay(self) -> Callable[..., tuple[Any, ...]]:
        """The reference meaning, and all that the `replay` backend is: the same calls again, as one function."""
        return compile_replay(self.inputs, self.nodes, self.outputs)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self.replay(*inputs)

    def __str__(self) -> str:
        return format_graph(self.name, self.inputs, self.nodes, self.outputs)
