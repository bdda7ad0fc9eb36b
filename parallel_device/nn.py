"""The ops of neural networks. Each acts on every device's own array, and has a gradient."""

from pdev_core.ops.nn.activations import gelu, relu, sigmoid
from pdev_core.ops.nn.convolution import conv2d
from pdev_core.ops.nn.layers import bias_add, layer_norm
from pdev_core.ops.nn.logits import (
    log_softmax,
    logsumexp,
    one_hot,
    softmax,
    sparse_softmax_cross_entropy,
)
from pdev_core.ops.nn.pooling import avg_pool, max_pool

__all__ = [
    "avg_pool",
    "bias_add",
    "conv2d",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
    "sparse_softmax_cross_entropy",
]
