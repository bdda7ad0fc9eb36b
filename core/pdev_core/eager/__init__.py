"""Tensors, and the path that takes each op on them to its devices."""
