"""The ops of neural networks."""

from pdev_core.ops.nn import activations, convolution, layers, logits, pooling  # noqa: F401
