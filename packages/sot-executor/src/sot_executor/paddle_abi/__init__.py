"""Every offset, mangled name and private layout of the C++ behind Paddle."""
