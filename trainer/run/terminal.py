"""What reaches the terminal and the log holds no control characters and no credentials."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from configs.secrets import masker
from configs.user_text import printable
from trainer.command_log import stderr_handler
from workers.cluster.processes.output import edit_own_output

logger = logging.getLogger("lockstep")


@contextlib.contextmanager
def safe_logging() -> Iterator[None]:
    """Our log goes to the caller's handlers if it has any, and else to stderr. Ray sets its own logger's level."""
    with contextlib.ExitStack() as stack:
        for each in (logger, logging.getLogger("ray")):
            stack.callback(each.setLevel, each.level)
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            handler = stderr_handler()
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        logger.addFilter(_make_printable)
        stack.callback(logger.removeFilter, _make_printable)
        yield


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


def mask_own_output() -> None:
    """In the driver, for tracebacks and what users' code prints. Its progress bars need their control characters."""
    edit_own_output(lambda text: masker().in_log(text))


@contextlib.contextmanager
def masking_output() -> Iterator[None]:
    with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):  # They put the streams back.
        mask_own_output()
        yield


def drop_unwritable_output() -> None:
    """Python would try it again at exit, and then change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
