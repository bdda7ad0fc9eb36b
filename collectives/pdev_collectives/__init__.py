"""Collectives: their algorithms, transports and gradients. Private to parallel-device."""
