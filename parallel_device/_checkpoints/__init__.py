"""Checkpoints. docs/internals/checkpoint-format.md specifies what is written."""

from parallel_device._checkpoints.loading import load, restore
from parallel_device._checkpoints.manager import CheckpointManager
from parallel_device._checkpoints.reader import CheckpointReader
from parallel_device._checkpoints.saving import save

__all__ = ["CheckpointManager", "CheckpointReader", "load", "restore", "save"]

CheckpointManager.__module__ = CheckpointReader.__module__ = "parallel_device"
