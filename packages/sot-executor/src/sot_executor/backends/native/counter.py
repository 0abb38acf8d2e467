"""Until its last user has gone."""

from sot_executor.paddle_abi.tensors import native_runs, reset_native_runs

__all__ = ["native_runs", "reset_native_runs"]
