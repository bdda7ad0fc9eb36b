"""Device types other than `cpu`: workers that keep their arrays in another library.

The caller only knows their names (`registry`). On such a worker every value is a `DeviceArray`,
which NumPy's functions hand themselves over to, so the kernels are the ones that `cpu` runs.
"""
