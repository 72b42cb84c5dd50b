"""Runs a command, and ends it and all its descendants when it exits or when its lifeline speaks or closes.

    python supervisor.py LIFELINE PROGRAM ARGUMENT...

It starts once for each session, so it imports only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from pathlib import Path

_GRACE_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36
_NOT_STARTED = 127


def main() -> int:
    lifeline, command = int(sys.argv[1]), sys.argv[2:]
    if keeper := os.fork():  # Ray kills a worker's direct children, and nothing below them.
        return _exit_code(os.waitpid(keeper, 0)[1])
    if sys.platform == "linux":  # Orphans then come to this process, even those that left the command's group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    os.set_inheritable(lifeline, False)
    endings = _pipe_of_endings()
    try:
        defaults = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM)
        leader = os.posix_spawn(command[0], command, os.environ, setpgroup=0, setsigdef=defaults, setsigmask=())
    except OSError as error:
        print(f"{command[0]} could not be started: {error.strerror}.", file=sys.stderr)
        return _NOT_STARTED
    try:
        status = _wait(leader, endings, [lifeline], None)
        if status is None:
            _signal_group(leader, signal.SIGTERM)
            status = _wait(leader, endings, [], time.monotonic() + _GRACE_SECONDS)
    finally:
        _kill_all(leader)
    return _exit_code(signal.SIGKILL if status is None else status)


def _exit_code(status: int) -> int:
    """As a shell gives it."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _pipe_of_endings() -> int:
    """It gets a byte when a child ends."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return readable


def _wait(leader: int, endings: int, interrupters: list[int], deadline: float | None) -> int | None:
    """The leader's status, or None if the wait was cut short. It collects the orphans that end meanwhile."""
    events = select.poll()  # `select` cannot take the high descriptors of a busy worker.
    for descriptor in (endings, *interrupters):
        events.register(descriptor, select.POLLIN)
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == leader:
            return status
        if ended:
            continue
        ready = events.poll(None if deadline is None else 1000 * max(deadline - time.monotonic(), 0))
        if [descriptor for descriptor, _ in ready] != [endings]:
            return None
        os.read(endings, 4096)


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _kill_all(leader: int) -> None:
    """Each child that dies leaves its own children to this process, until there is none."""
    _signal_group(leader, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for child in _children():
                with contextlib.suppress(PermissionError):
                    os.kill(child, signal.SIGKILL)
            time.sleep(0.01)


def _children() -> list[int]:
    children = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(folder.name))
    return children


if __name__ == "__main__":
    sys.exit(main())
