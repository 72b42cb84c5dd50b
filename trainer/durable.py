"""Writes that are whole or absent, even after a crash."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from configs.errors import LockstepError


def write_atomically(path: Path, pieces: Iterable[str]) -> None:
    # A lone surrogate in a user's text becomes its JSON escape.
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(pieces)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """The block writes the file that it is given, which then takes the path's place."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        flush_to_disk(partial)
        partial.replace(path)
        flush_to_disk(path.parent)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise LockstepError(f"Cannot write {path}: {error.strerror}.") from None


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
