"""Gives a generated kernel fresh copies of its arrays, with their strides and overlaps, where a stray access shows."""

import ctypes
import mmap
import os

import numpy as np

import treadle as wp


def _fenced(size, at_end):
    """Bytes that end, or else start, beside a page that cannot be read or written."""
    page = mmap.PAGESIZE
    usable = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    if os.name == "posix":
        for fence in (0, page + usable):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    return whole[page + (usable - size) * at_end :][:size]


def _owner(array):
    return array if array.base is None else array.base


class Memory:
    """`arrays` are the kernel's arguments. The gaps in a view are copied and compared too."""

    def __init__(self, hosts, parameters, device, fence_at_end):
        self._copies, self.arrays = {}, []
        for name, host in hosts.items():
            owner, type = _owner(host), parameters[name]
            if id(owner) not in self._copies:
                data = _fenced(owner.nbytes, fence_at_end)
                data[:] = owner.reshape(-1).view(np.uint8)
                self._copies[id(owner)] = name, owner, wp.array(data, device=device, copy=device != "cpu")
            address = self._copies[id(owner)][2].ptr + host.ctypes.data - owner.ctypes.data
            shape, strides = host.shape[: type.ndim], host.strides[: type.ndim]
            self.arrays.append(wp.array(ptr=address, dtype=type.dtype, shape=shape, strides=strides, device=device))

    def contents(self):
        return {
            name: copy.numpy().view(owner.dtype).reshape(owner.shape).copy()
            for name, owner, copy in self._copies.values()
        }
