"""How much more host memory this process may take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def free_host_memory() -> int:
    """In bytes: the machine's, or what the limit of a container or a Slurm job leaves."""
    free: int = psutil.virtual_memory().available
    for folder, limit_file, held in _control_groups():
        with contextlib.suppress(OSError, ValueError, KeyError):  # No limit: the file is absent, or says "max".
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free = min(free, int((folder / limit_file).read_text()) - sum(int(counts[name]) for name in held))
    return free


def _control_groups() -> Iterator[tuple[Path, str, tuple[str, ...]]]:
    """Ours and those above it, each with the file of its limit and the counts of what the kernel cannot drop."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield _GROUPS / group, "memory.max", ("anon", "shmem")
            elif controllers == "memory":  # Version 1.
                yield _GROUPS / "memory" / group, "memory.limit_in_bytes", ("total_rss", "total_shmem")
