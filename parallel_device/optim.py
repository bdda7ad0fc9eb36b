"""Optimisers, and a schedule for their rate."""

from parallel_device._optimizers import SGD, Adam, AdamW, warmup_cosine

__all__ = ["SGD", "Adam", "AdamW", "warmup_cosine"]
