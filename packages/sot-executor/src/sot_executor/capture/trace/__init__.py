"""The state of one translation: what it has read and assumed, made and changed."""
