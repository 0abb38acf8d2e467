"""The tensor IR: pure values, the primitives that make them, and programs over them."""
