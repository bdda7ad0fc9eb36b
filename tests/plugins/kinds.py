"""The device types that the tests register. Workers import this module too."""

import numpy as np


class Strict:
    """On a device of array_api_strict whose arrays refuse to become NumPy's, as a GPU's do, and
    with every write in place refused too."""

    namespace = "array_api_strict"

    def select(self, index):
        import array_api_strict as xp

        def refuse(*args):
            raise AssertionError("an array was written in place")

        names = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor imatmul"
        for name in names.split():
            setattr(type(xp.asarray(0)), f"__{name}__", refuse)
        return xp.Device("device1")

    def to_host(self, array):
        import array_api_strict as xp

        return np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE")))
