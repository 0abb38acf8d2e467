"""The variables of Paddle's own translator that sot recognises, and why each has no effect."""

_PROFILER = "sot has no profiler of its own; cProfile and Paddle's profiler both work."
_NUMPY = "NumPy arrays are always accepted as inputs of a graph."

WITHOUT_EFFECT = {
    "SOT_ENABLE_FASTER_GUARD": "Guards are always evaluated in C.",
    "SOT_ENABLE_GUARD_TREE": "There is one guard evaluator, and it is always in C.",
    "SOT_WITH_CONTROL_FLOW": "A branch on a tensor's data is always a graph break, after which capture resumes.",
    "SOT_BREAK_GRAPH_ON_GET_SYMBOLIC_VALUE": "Reading the value of a symbolic number always guards on that value.",
    "SOT_TRACE_NUMPY": _NUMPY,
    "ENV_SOT_TRACE_NUMPY": _NUMPY,
    "SOT_EVENT_LEVEL": _PROFILER,
    "ENABLE_SOT_STEP_PROFILER": _PROFILER,
}
