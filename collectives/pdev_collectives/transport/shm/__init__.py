"""The transport between the workers of one machine, over shared memory."""
