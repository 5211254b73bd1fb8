"""Set up glibc's heap for a process that frees and allocates the same large tensors every step."""

import ctypes
import functools
import mmap
import platform
import resource
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1
_STRICT_OVERCOMMIT = "2"


@functools.cache
def prepare(expected_bytes: int) -> None:
    """Keep freed memory, and ask for huge pages. With another C library this does nothing."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # By default each freed activation goes back to the kernel, which then has to map and zero
    # the pages again for the next one.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    if _addresses_are_free():
        _reserve_huge_pages(libc, expected_bytes)


def _addresses_are_free() -> bool:
    """Whether addresses that are never touched count against no limit."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    policy = Path("/proc/sys/vm/overcommit_memory")
    is_lenient = policy.is_file() and policy.read_text().strip() != _STRICT_OVERCOMMIT
    return is_lenient and all(limit == resource.RLIM_INFINITY for limit in limits)


def _reserve_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """The advice holds only for addresses that the heap already has, so it grows now.

    A large product walks more small pages than the processor can keep addresses for.
    """
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
