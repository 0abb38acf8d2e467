"""The loop IR, and the way to it from a `Program`: buffer assignment, lowering and fusion."""
