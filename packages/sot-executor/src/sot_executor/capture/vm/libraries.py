"""Python code that is better run as one step than followed from break to break."""

from __future__ import annotations

from types import FunctionType

_OPAQUE_PACKAGES = frozenset(
    """
    _pytest argparse asyncio bdb concurrent csv datetime decimal fractions glob hashlib importlib
    _frozen_importlib _frozen_importlib_external inspect io json linecache logging multiprocessing numpy
    pathlib pdb pickle pprint pydantic queue random re shutil socket statistics subprocess tempfile
    textwrap threading traceback unittest uuid warnings
    sot sot_env sot_executor sot_guards sot_hook sot_kernels
    """.split()
)
_OPAQUE_MODULES = (
    "paddle.distributed.communication.",
    "paddle.framework.io",
    "paddle.framework.random",
    "paddle.io.",
    "paddle.jit.",
    "paddle.optimizer.lbfgs",
)
_OPAQUE_IN_OPTIMIZERS = {"__init__", "minimize", "state_dict", "set_state_dict", "_add_accumulator"}
_EXPORTED_METHOD = "__i_m_p_l__"  # each method of a layer from `paddle.jit.load`
_OPAQUE_FUNCTIONS = {
    "paddle.base.dygraph.base": {"grad"},
    "paddle.base.dygraph.tensor_patch_methods": {"register_hook", "set_value", "__deepcopy__"},
    "paddle.nn.layer.layers": {"create_parameter", "set_state_dict"},
    "paddle.tensor.creation": {"create_parameter"},
    "collections": {"namedtuple"},
    "copy": {"deepcopy"},
    "dataclasses": {"dataclass", "make_dataclass"},
}
# These only read an attribute, or test a type.
_FOLLOWED_IN_INSPECT = """
    isclass isfunction ismethod ismodule Signature.parameters Signature.return_annotation
    Parameter.name Parameter.kind Parameter.default Parameter.annotation
    """
_EXCEPTIONS = {
    **{f"inspect.{name}": False for name in _FOLLOWED_IN_INSPECT.split()},
    "paddle.optimizer.lr.MultiplicativeDecay.get_lr": True,  # it loops once more in each epoch
}


def module_of(function: FunctionType) -> str:
    """Where its code was written: `__module__` may have been copied from a wrapped function."""
    name = function.__globals__.get("__name__")
    return name if type(name) is str else ""


def is_opaque(function: FunctionType) -> bool:
    module, wrapped = module_of(function), function.__dict__.get("__wrapped__")
    if (name := f"{module}.{function.__code__.co_qualname}") in _EXCEPTIONS:
        return _EXCEPTIONS[name]
    # A break inside Paddle's decorators would have to rebuild their frames on every call.
    if module.startswith("paddle.") and type(wrapped) is FunctionType and is_opaque(wrapped):
        return True
    return function.__code__.co_name != _EXPORTED_METHOD and (
        module.partition(".")[0] in _OPAQUE_PACKAGES
        or module.startswith(_OPAQUE_MODULES)
        or (module.startswith("paddle.optimizer.") and function.__code__.co_name in _OPAQUE_IN_OPTIMIZERS)
        or function.__code__.co_name in _OPAQUE_FUNCTIONS.get(module, ())
    )
