"""Models from `paddle.jit.load`. Their programs are decompiled to Python, which is then translated like any other."""
