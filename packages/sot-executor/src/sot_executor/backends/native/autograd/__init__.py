"""What a region knows about gradients: its tape, and the nodes of Paddle's graph that stand for it."""
