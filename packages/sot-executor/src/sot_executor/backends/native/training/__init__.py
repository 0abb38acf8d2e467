"""Compiling the forward and backward passes of a region, and running them under Paddle's autograd engine."""
