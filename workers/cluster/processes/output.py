"""Edits what a process prints."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from configs.user_text import printable


class _EditedStream:
    def __init__(self, stream: TextIO, edit: Callable[[str], str]) -> None:
        self._stream = stream
        self._edit = edit
        self._write: Callable[[str], int] = stream.write

    @property
    def write(self) -> Callable[[str], int]:
        """wandb puts its own `write` here, to upload the output. It too must get edited text."""
        inner = self._write

        def write(text: str) -> int:
            inner(self._edit(text))
            return len(text)

        return write

    @write.setter
    def write(self, replacement: Callable[[str], int]) -> None:
        self._write = replacement

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def edit_own_output(edit: Callable[[str], str]) -> None:
    sys.stdout = _EditedStream(sys.stdout, edit)
    sys.stderr = _EditedStream(sys.stderr, edit)


def guard_own_output() -> None:
    """In a worker, whose output Ray keeps in files. Reward functions often print responses."""
    edit_own_output(printable)
