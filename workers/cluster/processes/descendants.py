"""Keeps processes from outliving the one that started them, however it ends."""

import os
import signal
import subprocess
import threading

# It is a grandchild because Ray kills a worker's direct children, and nothing below them.
_WATCHER = "exec 3<&0; (trap '' INT TERM; cat <&3 >/dev/null; kill -KILL 0) &"


def end_descendants_with_this_process() -> None:
    """Starts a process group, with a watcher that kills it when this process's end of a pipe closes."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    watched, held = os.pipe()
    subprocess.run(["sh", "-c", _WATCHER], stdin=watched, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    os.close(watched)
    open_ends = [held]

    def close_in_child() -> None:
        """A forked child would keep the pipe open. Its own children must not close the number again."""
        if open_ends:
            os.close(open_ends.pop())

    os.register_at_fork(after_in_child=close_in_child)


def let_forks_be_terminated() -> None:
    """A fork inherits Ray's SIGTERM handler, under which `Process.terminate` and `Pool` wait for ever."""
    rays_handler = signal.getsignal(signal.SIGTERM)
    before = threading.local()

    def hold() -> None:  # Python drops a signal that reaches the child before its first line.
        before.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release_in_child() -> None:
        if signal.getsignal(signal.SIGTERM) == rays_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, before.blocked)

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release_in_child)


def end_group_with_this_process(group: int) -> "subprocess.Popen[bytes]":
    """Puts a watcher in another process group. Leaving its `with` block also kills that group."""
    return subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=group)
