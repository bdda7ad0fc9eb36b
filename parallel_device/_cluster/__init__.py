"""Workers on many machines. MPI runs among them alone, so the caller outlives their failures."""

from parallel_device._cluster.client import Cluster, connect, launch, mpi_comm

__all__ = ["Cluster", "connect", "launch", "mpi_comm"]

Cluster.__module__ = "parallel_device"
