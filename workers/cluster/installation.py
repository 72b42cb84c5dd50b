"""Which copy of Lockstep a process runs. A worker on another copy than the driver's would train with other code."""

import os
import zlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PACKAGES = ("configs", "reward", "rollout", "trainer", "workers")


def with_our_checkout(python_path: str) -> str:
    """A `PYTHONPATH` under which a new process imports this copy, whichever the environment has installed."""
    if not (ROOT / "pyproject.toml").exists():
        return python_path  # It is in site-packages, which must stay behind the standard library.
    return os.pathsep.join(filter(None, [str(ROOT), python_path]))


def source_checksums() -> dict[str, int]:
    paths = [path for package in _PACKAGES for path in (ROOT / package).rglob("*.py") if path.is_file()]
    return {str(path.relative_to(ROOT)): zlib.crc32(path.read_bytes()) for path in paths}
