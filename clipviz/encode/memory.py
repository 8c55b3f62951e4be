"""Giving back the memory of checkpoint tensors that have been copied into another precision."""

import ctypes
import mmap
from pathlib import Path

from torch import Tensor

MEMORY_MAP = Path("/proc/self/maps")


def release_mapped_pages(tensor: Tensor) -> None:
    """On Linux, let go of an unmodified tensor's pages if they map a file. Reading it again brings them back.

    A checkpoint is one mapping, which lives as long as any of its tensors. Without this, ViT-L-14 would hold 1.5 GB of
    fp32 weights beside their bf16 copies.
    """
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end and MEMORY_MAP.exists() and _maps_a_file(start, end):  # any other memory would be zeroed
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _maps_a_file(start: int, end: int) -> bool:
    with MEMORY_MAP.open("rb") as regions:  # in order of address
        for region in regions:
            addresses, _, _, _, inode, *path = region.split()
            low, high = (int(address, 16) for address in addresses.split(b"-"))
            if end <= high:
                return low <= start and inode != b"0" and path[-1] != b"(deleted)"
    return False
