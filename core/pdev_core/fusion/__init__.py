"""Runs of elementwise ops, views, writes and reductions, as machine code that has NumPy's bits."""
