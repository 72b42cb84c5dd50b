"""Asks a server's interpreter what it has installed. The trainer's own processes import no engine."""

import os
import subprocess
import sys
from pathlib import Path

from configs.errors import LockstepError
from configs.schema import RolloutConfig

_CUDA_RUNTIMES = """
import pathlib, nvidia
for root in nvidia.__path__:
    for library in pathlib.Path(root).glob("*/lib/libcudart.so.*"):
        print(library.parent)
"""
# Of the library that torch has loaded, which need not be the one that it was built with.
_NCCL_VERSION = """
import ctypes, torch
version = ctypes.c_int()
ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
print(version.value // 10000, version.value // 100 % 100, version.value % 100, sep=".")
"""


def server_python(config: RolloutConfig) -> str:
    return str(Path(config.server_python).expanduser()) if config.server_python else sys.executable


def inherited_python_path(python: str) -> str:
    """Another interpreter must not see the packages of this one."""
    return os.environ.get("PYTHONPATH", "") if python == sys.executable else ""


def cuda_runtime_folders(config: RolloutConfig, section: str) -> list[str]:
    """There are none if the engine uses the system's CUDA."""
    return (output_of(server_python(config), _CUDA_RUNTIMES, f"{section}.server_python") or "").splitlines()


def require_our_nccl(config: RolloutConfig, section: str) -> None:
    """NCCL refuses a group of two versions, but only at the first sync."""
    key = f"{section}.checkpoint_engine.backend=nccl"
    if mismatch := nccl_mismatch(server_python(config), key):
        raise LockstepError(
            f"{key} needs one version of NCCL on both sides, but {mismatch}. "
            "Use ipc or folder, or install the same version in both."
        )


def nccl_mismatch(python: str, key: str) -> str | None:
    """A version that cannot be read is left to NCCL."""
    ours = output_of(sys.executable, _NCCL_VERSION, key)
    theirs = output_of(python, _NCCL_VERSION, key)
    return f"the trainer has {ours} and {python} has {theirs}" if ours and theirs and ours != theirs else None


def output_of(python: str, program: str, key: str) -> str | None:
    """None if the program fails. `key` is the setting that made it run."""
    environment = {**os.environ, "PYTHONPATH": inherited_python_path(python)}
    try:
        done = subprocess.run(
            [python, "-c", program], cwd="/", env=environment, capture_output=True, text=True, timeout=300
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LockstepError(f"{key}: cannot run {python}. {error}") from None
    return None if done.returncode else done.stdout.strip()
