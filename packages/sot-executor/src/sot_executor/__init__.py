"""The opcode executor, its graphs and its backends."""
