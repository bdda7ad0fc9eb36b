"""Collectives: their algorithms, transports and gradients. Private to parallel-device."""

from pdev_collectives.ops import gradients as gradients
