"""Tensors that share memory, and writes, on top of values that never change."""
