"""Summaries of layers' calls, with which a translation skips the bytecode of a repeated block.

A summary says what one call read of its layer, which ops it ran and what it returned, relative to its arguments.
It serves a later call if those reads give the same answers, and nothing else that the call could see has changed.

- `calls`: when a call is summarised, and when a summary is used
- `signatures`: the arguments
- `likeness`: a quick look at the layer
- `reads`: the guards on the layer's own objects
- `effects`: its stores and warnings
- `ops`: the nodes and the result
- `weights`: those of frozen layers
- `surroundings`: all that a call can reach without its arguments
"""
