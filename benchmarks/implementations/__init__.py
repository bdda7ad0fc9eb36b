"""One module for each implementation, with one function for each workload, returning a `Case`.

A module is imported only in that implementation's own processes. One that runs as a process for
each device says which it is in `RANK`.
"""
