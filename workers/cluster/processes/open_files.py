"""The limit on a process's open files."""

import contextlib
import resource

_WANTED = 65536


def raise_open_file_limit() -> None:
    """Every request holds a socket. `ray.init` raises the soft limit, but `ray start` may leave its workers 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has a further limit below the hard one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))
