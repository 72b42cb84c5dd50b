"""Runs `symbolic.equal` in a child process under limits on CPU time and memory.

math-verify's own timeout needs the main thread, takes over SIGALRM, counts wall time (so a busy machine would change
scores) and does not bound memory. The child starts on first use, and ends when its input closes with its parent.
"""

import atexit
import contextlib
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

CPU_SECONDS = 2.0
MEMORY_BYTES = 2**30  # On top of what the imports take.

_lock = threading.Lock()
_child: subprocess.Popen[bytes] | None = None


class OverLimit(Exception):
    """The comparison ran out of time, which makes the whole answer wrong."""


def equal(answer: str, truth: str, forms: Sequence[str] = ()) -> bool:
    """A child that ends for another reason than its limit is an error, not a wrong answer."""
    global _child
    with _lock:
        if _child is None or _child.poll() is not None:
            stop()
            _child = _start()
        assert _child.stdin and _child.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                _child.stdin.write(json.dumps([answer, truth, forms, CPU_SECONDS]).encode() + b"\n")
                _child.stdin.flush()
            if reply := _child.stdout.read(1):
                return reply == b"1"
            status = _child.wait()
        except BaseException:
            stop()  # Or the next call would read this one's reply.
            raise
        if status != -signal.SIGPROF:
            raise RuntimeError(f"The process that runs math-verify ended with status {status}.")
        raise OverLimit


@atexit.register
def stop() -> None:
    global _child
    child = _child
    _child = None
    if child is not None:
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()


def _start() -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"}
    command = [sys.executable, "-P", "-W", "ignore", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _forget() -> None:
    global _child, _lock
    _child = None
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget)  # A forked copy must not share the pipes.


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The kernel ends the process, whatever code is running.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    replies = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    logging.disable()

    from reward.verifiers import symbolic

    # Lazy imports must not count against the first answer.
    symbolic.equal(r"\frac{x^2-1}{\sqrt{2}(x-1)}", r"\frac{x+1}{\sqrt{2}}")
    _limit_memory()
    for line in sys.stdin.buffer:
        answer, truth, forms, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        same = symbolic.equal(answer, truth, forms)
        signal.setitimer(signal.ITIMER_PROF, 0)
        with contextlib.suppress(BrokenPipeError):
            os.write(replies, b"1" if same else b"0")


def _limit_memory() -> None:
    with contextlib.suppress(OSError, ValueError):  # No /proc, or a lower limit holds already.
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_BYTES, in_use + MEMORY_BYTES))


if __name__ == "__main__":
    _serve()
