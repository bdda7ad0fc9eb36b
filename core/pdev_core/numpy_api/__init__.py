"""How NumPy's calls on tensors find their ops."""
