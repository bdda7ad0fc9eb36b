"""The ops of neural networks. Each takes tensors and global arrays, and has a gradient."""

from parallel_device._layers import attention, batch_norm, dropout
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
    "attention",
    "avg_pool",
    "batch_norm",
    "bias_add",
    "conv2d",
    "dropout",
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
