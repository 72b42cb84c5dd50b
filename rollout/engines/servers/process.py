"""A server's operating-system process, which cannot outlive its owner."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from configs.credentials import in_environment
from configs.secrets import masker, watch

# The server gets a process group of its own, with a watcher in it that reads a pipe from the owner. However the
# owner ends, the pipe closes and the watcher ends the group. The watcher is a grandchild because Ray kills a worker's
# direct children, and nothing below them.
_WATCHED = """
exec 3<&0 </dev/null
(trap '' TERM; cat <&3 >/dev/null; kill -TERM 0; sleep 3; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""
_TAIL_BYTES = 6000
_LAST_WORDS_SECONDS = 2.0  # A dead server's children may keep its output open.
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")


def reserve_port(address: str = "127.0.0.1") -> socket.socket:
    """While this socket is open, the kernel gives its port to nobody who asks for a free one.

    A server binds it minutes later. On Linux it can, as both sockets allow reuse and this one does not listen.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((address, 0))
    return reservation


def _copy_masked(pipe: int, log: BinaryIO) -> None:
    """A server logs its flags, and its errors may quote its environment. A progress bar's line ends in a return."""
    with log, os.fdopen(pipe, encoding="utf-8", errors="replace", newline="") as lines:
        for line in lines:
            with contextlib.suppress(OSError):  # A full disk must not block the server.
                log.write(masker().in_log(line).encode())


class ServerProcess:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        watch(in_environment(environment))
        log_file = log.open("ab", buffering=0)
        self._log_start = log_file.tell()  # A resumed run adds to the earlier log.
        readable, writable = os.pipe()
        self._copying = threading.Thread(target=_copy_masked, args=(readable, log_file), name="server log", daemon=True)
        self._copying.start()
        with os.fdopen(writable, "wb") as output:
            self._process = subprocess.Popen(
                ["sh", "-c", _WATCHED, "sh", *command],
                env={**os.environ, **environment},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def log_tail(self, lines: int) -> str:
        if self.exit_code is not None:
            self._copying.join(_LAST_WORDS_SECONDS)
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - _TAIL_BYTES))
            text = file.read().decode(errors="replace").replace("\r", "\n")
        return "\n".join([line for line in _CONTROL_CHARACTERS.sub("", text).split("\n") if line.strip()][-lines:])

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._copying.join(_LAST_WORDS_SECONDS)

    def stop(self) -> None:
        self._process.communicate()  # Closes the pipe, and waits for the watcher to act.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._copying.join(_LAST_WORDS_SECONDS)
