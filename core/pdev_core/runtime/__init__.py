"""Worker processes, and the queue and memory that connect the caller to them."""
