"""`explain`, `export` and `check`."""
