"""Gives back the memory of weights that were read from a memory-mapped file, once they have been converted."""

import ctypes
import mmap
from pathlib import Path

from torch import Tensor

_MAPS = Path("/proc/self/maps")


class MappedPages:
    """The files that this process has mapped. Outside Linux it knows none, and the system drops their pages later.

    A page that was read counts as the process's memory until the whole file is unmapped. So converting a checkpoint
    would seem to need room for both its forms.
    """

    def __init__(self) -> None:
        lines = _MAPS.read_bytes().splitlines() if _MAPS.exists() else []
        self._ranges = [
            [int(address, 16) for address in addresses.split(b"-")]
            for addresses, access, _, _, inode, *_ in map(bytes.split, lines)
            if access.endswith(b"p") and inode != b"0"
        ]

    def holds(self, tensor: Tensor) -> bool:
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        is_inside = any(low <= start < end <= high for low, high in self._ranges)
        return is_inside and tensor.is_cpu and tensor.is_contiguous()

    def release(self, tensor: Tensor) -> None:
        """Drop a tensor's pages if they are a file's. Any later use reads them from that file again."""
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        # Only whole pages, since the first and the last may be shared with another tensor.
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end and self.holds(tensor):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
