"""SIGTERM and Ctrl-C. Before training they end the run at once. During it, they wait for a state that can be saved."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stop:
    """A stop travels as KeyboardInterrupt, which Ray and asyncio let through."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._react: Callable[[], None] = _interrupt

    @property
    def exit_code(self) -> int:
        return 128 + (self.signal or signal.SIGINT)

    def listen(self) -> None:
        """Call again after Ray has started, since it installs a handler of its own."""
        for number in _SIGNALS:
            signal.signal(number, self._handle)

    @contextlib.contextmanager
    def reacting(self, react: Callable[[], None]) -> Iterator[None]:
        """Within the block a signal only calls `react`, and `check` acts on it."""
        before, self._react = self._react, react
        try:
            yield
        finally:
            self._react = before

    def check(self) -> None:
        if self.signal:
            _interrupt()

    def _handle(self, number: int, frame: Any) -> None:
        if self.signal and number == signal.SIGINT:
            os._exit(self.exit_code)  # Every process of the run ends with this one.
        if not self.signal:
            self.signal = number
            with contextlib.suppress(OSError):  # Not through the log, which may be in the middle of a line.
                os.write(2, f"\n{signal.Signals(number).name}: stopping. Another Ctrl-C exits at once.\n".encode())
            self._react()


def _interrupt() -> None:
    raise KeyboardInterrupt
