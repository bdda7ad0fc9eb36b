"""The transport between the workers of a cluster. Only they import it, since that starts MPI."""
