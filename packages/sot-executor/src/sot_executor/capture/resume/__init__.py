"""Going on from the middle of a call: in the interpreter, or in another translation."""
