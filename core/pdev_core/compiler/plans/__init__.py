"""Plans: a traced program as one device runs it, in straight-line NumPy calls on reused buffers."""
