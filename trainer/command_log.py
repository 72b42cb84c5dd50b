"""The log as a command prints it, without control characters or credentials."""

import logging

from configs.user_text import printable

logger = logging.getLogger("lockstep")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        return printable(prefix + super().format(record))


def stderr_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    return handler


def log_to_stderr() -> None:
    """For a command, whose process it is."""
    logger.handlers = [stderr_handler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
