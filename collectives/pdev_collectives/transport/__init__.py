"""What carries arrays between a group's workers: the link, over shared memory or MPI."""
