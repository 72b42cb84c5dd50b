"""Keeps a second run out of a folder while the first lives.

A file lock ends with its process, but some shared file systems keep it within one node. So the holder also rewrites
the file every few seconds, and a run on another node watches for that.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from configs.errors import LockstepError
from configs.schema import TrainerConfig

logger = logging.getLogger("lockstep")

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
_RUN_FOLDER = "default_local_dir"


@contextlib.contextmanager
def folders_locked(config: TrainerConfig) -> Iterator[None]:
    """The run's own and those of its dumps."""
    keys: dict[Path, str] = {}
    for key in (_RUN_FOLDER, "rollout_data_dir", "validation_data_dir"):
        if name := getattr(config, key):
            keys.setdefault(Path(name).expanduser().resolve(), key)
    with contextlib.ExitStack() as stack:
        for folder, key in keys.items():
            stack.enter_context(locked(folder, key))
        yield


@contextlib.contextmanager
def locked(folder: Path, key: str = _RUN_FOLDER) -> Iterator[None]:
    path = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise LockstepError(f"trainer.{key}: cannot write in {folder}: {error.strerror}.") from None
    host = socket.gethostname()
    try:
        _claim(descriptor, path, key, host)
        with _beating(descriptor, host):
            yield
    finally:
        os.close(descriptor)


def _claim(descriptor: int, path: Path, key: str, host: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        vouched_for = host
    except BlockingIOError:
        raise _in_use(path, key) from None
    except OSError:  # This file system has no locks.
        vouched_for = None
    holder = _read(path)
    if holder and holder.split()[0] != vouched_for and _is_beating(path, holder):
        raise _in_use(path, key)


@contextlib.contextmanager
def _beating(descriptor: int, host: str) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        for count in itertools.count():
            with contextlib.suppress(OSError):  # A full disk is reported where it matters.
                os.pwrite(descriptor, f"{host} {os.getpid()} {count}".ljust(128).encode(), 0)
                os.fsync(descriptor)
            if ended.wait(BEAT_SECONDS):
                break
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, 0)

    thread = threading.Thread(target=beat, name="folder lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _read(path: Path) -> str:
    """Opened anew each time, which makes NFS ask its server."""
    return path.read_text(errors="replace").strip()


def _is_beating(path: Path, holder: str) -> bool:
    logger.info("%s was last used on %s. Watching it for %g s.", path.parent, holder.split()[0], SILENCE_SECONDS)
    deadline = time.monotonic() + SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        now = _read(path)
        if now != holder:
            return bool(now)
    return False


def _in_use(path: Path, key: str) -> LockstepError:
    host, pid, *_ = [*_read(path).split(), "?", "?"]
    keys = f"experiment_name or trainer.{key}" if key == _RUN_FOLDER else key
    return LockstepError(
        f"Another run is using {path.parent}: process {pid} on {host}. End it, or give trainer.{keys} a new value."
    )
