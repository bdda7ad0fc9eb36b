"""The user's process, which starts workers, queues their commands and waits for replies."""
