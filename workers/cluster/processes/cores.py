"""How many cores this process may use."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # No container limit: the file is absent, or says "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def default_worker_count(cores_per_worker: int) -> int:
    return min(max(usable_cores() // cores_per_worker, 1), 8)
