"""Tensors, ops, gradients, traces and the workers that run them. Private to parallel-device."""
