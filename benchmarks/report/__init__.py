"""The measurements behind docs/performance.md, and their writing."""
