"""A worker process, which holds arrays and runs the caller's commands in order."""
