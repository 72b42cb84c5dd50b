"""The options of glibc's allocator in a process whose device is the CPU."""

import ctypes
import platform

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # As in malloc.h.


def keep_freed_memory() -> None:
    """Otherwise each micro-batch gives its activations' pages back, and the next has the kernel clear them again."""
    if _IS_GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)  # The most that it takes.
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_TOP_PAD, 2**27)  # A thread's memory lies in heaps of half this size, and an empty one then stays.


def return_freed_memory() -> None:
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
