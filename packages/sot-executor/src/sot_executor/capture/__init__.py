"""Interpreting a call's bytecode, and recording what it does. Each part imports only those listed after it.

- `models`: what functions written in C do, for the machine
- `summaries`: a repeated layer is interpreted for its first few calls, and the rest are copied from those
- `recording`: a call of a Paddle op becomes a node of the graph
- `vm`: the machine, which interprets micro-ops on traced values
- `trace`: those values, with the guards, effects and nodes that have been recorded
- `resume`: handing frames over to the interpreter, or to the next translation
- `bytecode`: decoding into micro-ops, frames of them, and assembling code that starts in mid-function
- `probes`: the functions of `psdb`
- `polyfills`: Python bodies for what CPython does in C
"""
