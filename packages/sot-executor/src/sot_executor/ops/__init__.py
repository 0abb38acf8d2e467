"""Paddle's ops: what is known about each, and how a call of one is recorded."""
