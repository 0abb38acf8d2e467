"""The only code that knows how CPython versions spell their bytecode."""
