"""Keeps processes from outliving the one that started them, however it ends."""

import os
import subprocess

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
    # A forked child would keep the pipe open.
    os.register_at_fork(after_in_child=lambda: os.close(open_ends.pop()) if open_ends else None)


def end_group_with_this_process(group: int) -> "subprocess.Popen[bytes]":
    """Puts a watcher in another process group. Leaving its `with` block also kills that group."""
    return subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=group)
