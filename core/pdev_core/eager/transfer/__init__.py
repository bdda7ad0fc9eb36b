"""Moving values: up to the workers, down to the host, and from one device to another."""
