"""Other libraries' side of DLPack, on an imitated GPU, whose memory is really the host's."""

import ctypes

import numpy as np

from tilewright.operations.dlpack import capsule_name, capsule_pointer

CPU, CUDA = 1, 2


def relabelled(capsule, *device):
    """The capsule, now claiming another device, and the device that it claimed."""
    name = capsule_name(capsule)
    header = {b"dltensor": 0, b"dltensor_versioned": 32}[name]
    fields = (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, name) + header + 8)
    claimed, fields[:] = tuple(fields), device
    return capsule, claimed


class Lent:
    """An array of the host's, offered as one on a GPU."""

    def __init__(self, array, ordinal=0):
        self.array, self.ordinal, self.streams = array, ordinal, []

    def __dlpack_device__(self):
        return CUDA, self.ordinal

    def __dlpack__(self, *, stream=None, **options):
        self.streams.append(stream)
        return relabelled(self.array.__dlpack__(**options), CUDA, self.ordinal)[0]


class LentUnversioned(Lent):
    """As a library offers it that predates DLPack 1.0."""

    def __dlpack__(self, *, stream=None):
        return super().__dlpack__(stream=stream)


class LentByInterface:
    """As a library offers it that has only the CUDA array interface."""

    def __init__(self, driver, array, ordinal=0, **changes):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        driver.foreign[range(*np.lib.array_utils.byte_bounds(array))] = ordinal
        self.__cuda_array_interface__ = {**array.__array_interface__, "stream": None, **changes}


class OnHost:
    """An array on a GPU as a consumer on this stream gets it, but readable here."""

    def __init__(self, array, stream=None):
        self.array, self.stream = array, stream

    def __dlpack_device__(self):
        return CPU, 0

    def __dlpack__(self, *, max_version=None, **_):
        capsule = self.array.__dlpack__(stream=self.stream, max_version=max_version)
        capsule, claimed = relabelled(capsule, CPU, 0)
        assert claimed == self.array.__dlpack_device__()
        return capsule


def taken(array, stream=None):
    return np.from_dlpack(OnHost(array, stream))
