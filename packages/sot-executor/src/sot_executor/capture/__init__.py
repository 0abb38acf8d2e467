"""Interpreting bytecode, and recording the graph, the guards and the effects of a call."""
