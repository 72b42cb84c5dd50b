"""What reaches the terminal and the log holds no control characters and no credentials."""

import logging
import os
import sys
from collections.abc import Iterable

from configs.credentials import Credential
from configs.secrets import masker, watch
from configs.user_text import printable
from workers.cluster.output import edit_own_output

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


def mask_own_output() -> None:
    """In the driver, for tracebacks and what users' code prints. Its progress bars need their control characters."""
    edit_own_output(lambda text: masker().in_log(text))


def drop_unwritable_output() -> None:
    """Python would try it again at exit, and then change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
