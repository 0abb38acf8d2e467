"""Rewrites from one `Program` to another."""
