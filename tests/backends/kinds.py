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


class OtherSigns(Strict):
    """A library whose factorizations are as right as NumPy's, and not the same."""

    def select(self, index):
        from array_api_strict import linalg

        eigh, svd, qr = linalg.eigh, linalg.svd, linalg.qr
        linalg.eigh = lambda a: (r := eigh(a))._replace(eigenvectors=-r.eigenvectors)
        linalg.svd = lambda a, **how: (r := svd(a, **how))._replace(U=-r.U, Vh=-r.Vh)
        linalg.qr = lambda a, **how: (r := qr(a, **how))._replace(Q=-r.Q, R=-r.R)
        return super().select(index)
