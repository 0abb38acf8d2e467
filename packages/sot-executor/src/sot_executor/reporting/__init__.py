"""Counters, events, logs and progress."""
