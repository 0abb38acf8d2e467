"""Graphs as programs for Paddle's static executor: for the `pir` backend, and for export."""
