"""The only code that knows how bytecode differs between versions of CPython."""
