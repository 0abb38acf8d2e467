"""Building and running Paddle's static programs while other threads run eagerly.

Paddle's own ways to do either (`to_static`, `jit.save`, `enable_static`) switch flags, and a mode that new threads
inherit. Nothing here does.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.base import core, framework

from sot_executor.paddle_abi.tensors import dense

Value: TypeAlias = Any  # a tensor in a program
Program: TypeAlias = Any

ops: Any = core.pir.ops
_building = threading.RLock()  # Paddle has one insertion point for all programs


def is_value(leaf: object) -> bool:
    return isinstance(leaf, core.pir.Value)


@contextlib.contextmanager
def building() -> Iterator[Program]:
    """A new program, to which this thread's calls of Paddle add ops."""
    # The tracer is local to a thread, but assigning the attribute would also set what new threads start with.
    state = vars(framework.global_var)
    tracer, program = state["_dygraph_tracer_"], core.pir.Program()
    with _building, paddle.enable_grad(), program.global_block():
        try:
            state["_dygraph_tracer_"] = None
            core._switch_tracer(None)
            yield program
        finally:
            state["_dygraph_tracer_"] = tracer
            core._switch_tracer(tracer)


def placeholder(name: str, shape: Sequence[object], dtype: Any) -> Value:
    """An input of the program. A size that is not an int may vary."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return ops.data(name, sizes, getattr(paddle, dtype) if isinstance(dtype, str) else dtype, core.Place())


def as_tensor(x: Any) -> paddle.Tensor:
    """A graph's input (a tensor, an array or a number) as a program's."""
    return x.detach() if isinstance(x, paddle.Tensor) else paddle.to_tensor(np.asarray(x))


class Executable:
    """A program whose inputs and results are variables of a scope, by name. Threads take turns to run it."""

    def __init__(self, program: Program, results: Sequence[str]) -> None:
        if framework.in_cinn_mode():
            core.pir.apply_cinn_pass(program)
        self._program, self._results = program, results
        self._executor: Any = None  # made at the first run, when the scope has the inputs
        self._scope, self._lock = core.Scope(), threading.Lock()
        _executables.add(self)

    def forget_threads(self) -> None:
        """In a forked child, the executor has lost its workers. It is leaked, since its destructor would join them."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._executor))
        self._executor, self._scope, self._lock = None, core.Scope(), threading.Lock()

    @classmethod
    def giving(cls, program: Program, results: Mapping[str, Value]) -> Executable:
        """For the program that is being built."""
        for name, value in results.items():
            # Only a tensor that a kernel writes, and that has no other name, can be made a variable of the scope.
            producer = value.get_defining_op().name()
            is_shared = value.persistable or producer == "pd_op.data" or producer.startswith("builtin.")
            result = ops.assign(value) if is_shared else value
            result.persistable = True
            ops.set_persistable_value(result, name)
        return cls(program, list(results))

    def __call__(self, inputs: Mapping[str, paddle.Tensor]) -> list[paddle.Tensor]:
        scope, tensors = self._scope, [*map(dense, inputs.values())]
        with self._lock:
            try:
                for name, tensor in zip(inputs, tensors, strict=True):
                    core.set_feed_variable(scope, tensor.get_tensor(), name, 0)
                self._executor = self._executor or self._new_executor(scope)
                self._executor.run(list(inputs), False)
                return [core.eager.Tensor(scope.find_var(name).get_tensor()) for name in self._results]
            finally:
                for variable in filter(None, map(scope.find_var, (*inputs, *self._results))):
                    variable.get_tensor()._clear()  # or the next run would write its results over these

    def _new_executor(self, scope: Any) -> Any:
        place = core.Place()
        place.set_place(framework._current_expected_place_())  # type: ignore[no-untyped-call]
        return core.StandaloneExecutor(place, core.Plan([core.Job("default")], {"default": self._program}), scope)


def _after_fork() -> None:
    _building.release()
    for executable in _executables:
        executable.forget_threads()


_executables: weakref.WeakSet[Executable] = weakref.WeakSet()
os.register_at_fork(before=_building.acquire, after_in_parent=_building.release, after_in_child=_after_fork)
