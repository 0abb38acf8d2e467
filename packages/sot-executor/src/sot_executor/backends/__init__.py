"""Backends: each turns a `FunctionGraph` into a callable."""
