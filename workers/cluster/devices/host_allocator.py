"""The options of glibc's allocator in a process that computes on its CPU. Other C libraries ignore them.

By default each large tensor is mapped afresh, and the faults of its pages take a tenth of an update. With these, freed
memory stays in one heap for the next tensor, and the heap has huge pages.
"""

import contextlib
import ctypes
import os
from collections.abc import Mapping

_VARIABLE = "GLIBC_TUNABLES"
_ONE_HEAP = {"arena_max": 1, "mmap_max": 0, "trim_threshold": 2**40, "hugetlb": 1}
# Aligning a tensor leaves slivers on both sides. Cached ones never merge with it again, and without them its place is
# too small for the next tensor of its size. The heap would grow by a third.
_NO_CACHED_SLIVERS = {"tcache_count": 0, "mxfast": 0}


def allocator_variables(given: Mapping[str, str]) -> dict[str, str]:
    """glibc reads them as a process starts. The user's own, in `given` or in this process, come last and so stand."""
    ours = [f"glibc.malloc.{name}={value}" for name, value in (_NO_CACHED_SLIVERS | _ONE_HEAP).items()]
    users = given.get(_VARIABLE, os.environ.get(_VARIABLE))
    return {_VARIABLE: ":".join(filter(None, [*ours, users]))}


def return_freed_memory() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
