"""Random numbers: a generator's state, the ops that draw from it, and its methods."""
