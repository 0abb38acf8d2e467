"""What the executor knows about callables that are written in C. Importing this registers it all."""

from sot_executor.models import (  # noqa: F401
    arrays,
    attributes,
    callables,
    class_statements,
    composites,
    conversions,
    dicts,
    gradients,
    iteration,
    modes,
    objects,
    operators,
    py_layers,
    runtime,
    scalars,
    sequences,
    sets,
    tensor_layouts,
    tensors,
    wrappers,
)
