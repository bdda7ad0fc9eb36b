"""What the caller and its workers use of Linux: memory, cores, signals and sockets."""
