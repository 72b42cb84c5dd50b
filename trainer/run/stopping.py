"""SIGTERM and Ctrl-C. Before training they end the run at once. During it, they wait for a state that can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _interrupt() -> None:
    raise KeyboardInterrupt


class Stop:
    """A signal handler. A stop travels as KeyboardInterrupt, which Ray and asyncio let through."""

    def __init__(self, at_second_interrupt: Callable[[], None] = _interrupt) -> None:
        self.signal: int | None = None
        self._at_second_interrupt = at_second_interrupt
        self._react: Callable[[], None] = _interrupt

    @classmethod
    def of_a_command(cls) -> "Stop":
        """A second Ctrl-C ends the process, and every process of the run ends with it."""
        return cls(lambda: os._exit(128 + signal.SIGINT))

    @property
    def exit_code(self) -> int:
        return 128 + (self.signal or signal.SIGINT)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread gets signals."""
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, self) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def reacting(self, react: Callable[[], None]) -> Iterator[None]:
        """Within the block a signal only calls `react`, and `check` acts on it."""
        before = self._react
        self._react = react
        try:
            yield
        finally:
            self._react = before

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """For what must not be left half done. A signal acts at the end of the block."""
        with self.reacting(lambda: None):
            yield
        self.check()

    def check(self) -> None:
        if self.signal:
            _interrupt()

    def __call__(self, number: int, frame: Any) -> None:
        if self.signal:
            if number == signal.SIGINT:
                self._at_second_interrupt()
            return
        self.signal = number
        with contextlib.suppress(OSError):  # Not through the log, which may be in the middle of a line.
            os.write(2, f"\n{signal.Signals(number).name}: stopping. Another Ctrl-C exits at once.\n".encode())
        self._react()


@contextlib.contextmanager
def stop_for_one_call() -> Iterator[Stop]:
    """The command's, if it is the caller. Any other caller gets its signal once the run has been taken down."""
    handler = signal.getsignal(signal.SIGINT)
    if isinstance(handler, Stop):
        yield handler
        return
    stop = Stop()
    try:
        with stop.listening():
            yield stop
    finally:
        if stop.signal == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
    stop.check()  # It came as the run was ending. A loop of runs must end too.
