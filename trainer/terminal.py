"""What reaches the terminal and the log holds no control characters and no credentials."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from configs.secrets import masked, secret_values

logger = logging.getLogger("lockstep")

_CONTROL = re.compile("\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, secrets: Sequence[str] = ()) -> str:
    """Newlines and tabs stay. An escape sequence shows as the text \\x1b[..."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), masked(text, secrets))


class _Formatter(logging.Formatter):
    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__()
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return printable(prefix + super().format(record), self._secrets)


def log_to_stderr(secrets: Sequence[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(secrets))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


class _PrintableStream:
    def __init__(self, stream: TextIO, secrets: Sequence[str]) -> None:
        self._stream, self._secrets = stream, secrets

    def write(self, text: str) -> int:
        self._stream.write(printable(text, self._secrets))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def guard_own_output() -> None:
    """In a worker, whose output Ray keeps in files. Reward functions often print responses."""
    secrets = secret_values(None)
    sys.stdout = _PrintableStream(sys.stdout, secrets)
    sys.stderr = _PrintableStream(sys.stderr, secrets)


def drop_unwritable_output() -> None:
    """Python would try it again at exit, and then change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
