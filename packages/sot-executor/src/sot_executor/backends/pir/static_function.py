"""A static program as a callable on eager tensors, and its derivatives."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.autograd import ir_backward
from paddle.base import core
from paddle.static import InputSpec

from sot_executor.backends.pir.static_program import NotStaticError


class Function:
    """`body` takes a list of static values and returns one. It is built at once, or `NotStaticError` is raised."""

    def __init__(
        self, body: Callable[[list[Any]], list[Any]], specs: Sequence[Any], records: Sequence[int] = ()
    ) -> None:
        """Paddle's own node gives the results a gradient with respect to the inputs at `records`."""
        self._body, self._specs = body, specs
        self._derivatives: dict[object, Function] = {}
        refusals: list[NotStaticError] = []

        def program(inputs: list[Any]) -> list[Any]:
            try:
                results = body(list(inputs))
            except NotStaticError as refusal:
                refusals.append(refusal)  # Paddle wraps what passes through it
                raise
            self._results = [(value.shape, value.dtype) for value in results]
            return results

        self._static: Any = paddle.jit.to_static(
            paddle.jit.not_to_static(program),
            input_spec=[
                [InputSpec(spec[0], spec[1], f"x{at}", at not in records) for at, spec in enumerate(specs)],
            ],
            full_graph=True,
            backend="CINN" if core.is_compiled_with_cinn() else None,
        )
        if not records:
            self._static.eval()
        self._mode = functools.partial(paddle.set_grad_enabled, bool(records))
        try:
            with warnings.catch_warnings(action="ignore"), self._mode():
                _ = self._static.concrete_program
        except Exception as error:
            raise (refusals or [NotStaticError(f"Paddle refused it ({type(error).__name__})")])[0] from None

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        with self._mode():
            return list(self._static(list(inputs)))

    def derivative(self, results: tuple[int, ...], sources: tuple[int, ...]) -> Function:
        """From the inputs and then the gradients of some results, to the gradients of the inputs at `sources`."""
        count = len(self._specs)

        @paddle.enable_grad()
        def body(values: list[Any]) -> list[Any]:
            inputs = values[:count]
            for at in sources:
                if inputs[at].stop_gradient:
                    inputs[at] = paddle.assign(inputs[at])
                    inputs[at].stop_gradient = False
            outputs, wanted = self._body(list(inputs)), [inputs[at] for at in sources]
            pairs = [
                (outputs[at], seed)
                for at, seed in zip(results, values[count:], strict=True)
                if not outputs[at].stop_gradient
            ]
            found: Any = [None] * len(wanted)
            if pairs:
                roots, seeds = map(list, zip(*pairs, strict=True))
                found = ir_backward.grad(roots, wanted, seeds, create_graph=True, allow_unused=True)
            return [
                paddle.zeros_like(x) if gradient is None else gradient
                for x, gradient in zip(wanted, found, strict=True)
            ]

        if (results, sources) not in self._derivatives:
            self._derivatives[results, sources] = Function(body, [*self._specs, *(self._results[at] for at in results)])
        return self._derivatives[results, sources]
