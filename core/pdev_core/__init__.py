"""The eager context: devices, tensors, ops, executors and workers. Private to parallel-device."""

# Tensor's methods and the ops that they run refer to each other. Loading Tensor first unties that.
from pdev_core.eager import tensor as tensor
