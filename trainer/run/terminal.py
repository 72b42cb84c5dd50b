"""What reaches the terminal and the log holds no control characters and no credentials."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from configs.credentials import Credential
from configs.secrets import masker, watch
from configs.user_text import printable

logger = logging.getLogger("lockstep")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return printable(prefix + super().format(record))


def log_to_stderr(credentials: Iterable[Credential] = ()) -> None:
    watch(credentials)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


class _EditedStream:
    def __init__(self, stream: TextIO, edit: Callable[[str], str]) -> None:
        self._stream = stream
        self._edit = edit
        self._write: Callable[[str], int] = stream.write

    @property
    def write(self) -> Callable[[str], int]:
        """wandb puts its own `write` here, to upload the output. It too must get edited text."""
        inner = self._write

        def write(text: str) -> int:
            inner(self._edit(text))
            return len(text)

        return write

    @write.setter
    def write(self, replacement: Callable[[str], int]) -> None:
        self._write = replacement

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def guard_own_output() -> None:
    """In a worker, whose output Ray keeps in files. Reward functions often print responses."""
    _edit_own_output(printable)


def mask_own_output() -> None:
    """In the driver, for tracebacks and what users' code prints. Its progress bars need their control characters."""
    _edit_own_output(lambda text: masker().in_log(text))


def _edit_own_output(edit: Callable[[str], str]) -> None:
    sys.stdout = _EditedStream(sys.stdout, edit)
    sys.stderr = _EditedStream(sys.stderr, edit)


def drop_unwritable_output() -> None:
    """Python would try it again at exit, and then change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
