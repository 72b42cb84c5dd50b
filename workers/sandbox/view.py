"""What a program in the local sandbox sees: the interpreter, its standard library, NumPy and shared libraries."""

import functools
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path

# Not all of /usr or of the interpreter's prefix: projects and settings are kept there too.
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/etc/alternatives")


@dataclass(frozen=True)
class View:
    python: str
    mounts: list[str]  # Arguments for bwrap.
    environment: dict[str, str]


@functools.cache
def program_view() -> View:
    # The interpreter behind a virtual environment, which may itself lie in the user's project.
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    libraries = [Path(sys.base_prefix).resolve() / name for name in ("lib", sys.platlibdir)]
    wanted = dict.fromkeys([*map(Path, _SYSTEM), *libraries, python])
    shown = [path for path in wanted if path.exists()]
    covered = _package_folders(shown)
    numpy = _numpy_folders()

    mounts = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/dev/shm", "--tmpfs", "/tmp"]
    for path in shown:
        if path.is_symlink() and path.resolve() in shown:
            mounts += ["--symlink", str(path.resolve()), str(path)]
        else:
            mounts += _read_only(path)
    for path in covered:
        mounts += ["--tmpfs", str(path)]
    for path in numpy:  # In place, since its extensions find their libraries by relative paths.
        mounts += _read_only(path)
    for path in [*covered, Path("/dev"), Path("/")]:
        mounts += ["--remount-ro", str(path)]

    environment = {
        "HOME": "/tmp",
        "PATH": str(python.parent),
        "LD_LIBRARY_PATH": str(libraries[0]),
        "PYTHONPATH": str(numpy[0].parent) if numpy else "",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # The same program gets the same score.
        # Otherwise each core and each thread takes a share of the limits on processes and address space.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
    }
    return View(str(python), mounts, environment)


def _package_folders(shown: list[Path]) -> list[Path]:
    """They are covered up, so that a score does not depend on what the machine happens to have installed."""
    folders: set[Path] = set()
    for path in shown:
        folders.update(folder.resolve() for folder in path.glob("python*/*-packages") if folder.is_dir())
    return sorted(folder for folder in folders if any(map(folder.is_relative_to, shown)))


def _read_only(path: Path) -> list[str]:
    """The folders that bwrap makes on the way to a mount would be closed to a program that runs as nobody."""
    arguments = []
    for folder in reversed(path.parents[:-1]):
        arguments += ["--dir", str(folder)]
    return [*arguments, "--ro-bind", str(path), str(path)]


def _numpy_folders() -> list[Path]:
    spec = importlib.util.find_spec("numpy")
    if spec is None or spec.origin is None:
        return []
    package = Path(spec.origin).parent.resolve()
    return [folder for folder in (package, package.with_name("numpy.libs")) if folder.is_dir()]
