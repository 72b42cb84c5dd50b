"""Shows a request's tokens to its sender while they are drawn.

The sender asks for what follows the tokens that it has. One that falls behind gets many at once, so nothing queues up.
"""

import contextlib
import threading
import weakref
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple


class Cursor(NamedTuple):
    feed: str
    known: int  # Tokens.


class Feed:
    """It has one reader, and may be used from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokens: list[int] = []
        self._waiting: tuple[int, Future[list[int]]] | None = None

    def publish(self, tokens: list[int]) -> None:
        """`tokens` is the list that grows. That of a second attempt is not shown, since it may contradict the first."""
        self._tokens = self._tokens or tokens
        self._answer()

    def after(self, known: int) -> Future[list[int]]:
        """The reader cancels it when its request has ended."""
        future: Future[list[int]] = Future()
        future.add_done_callback(self._forget)  # This also keeps the feed for a request that has yet to arrive.
        with self._lock:
            self._waiting = (known, future)
        self._answer()
        return future

    def _answer(self) -> None:
        with self._lock:
            if self._waiting is None or len(self._tokens) <= self._waiting[0]:
                return
            (known, future), self._waiting = self._waiting, None
        with contextlib.suppress(InvalidStateError):
            future.set_result(self._tokens[known:])

    def _forget(self, future: Future[list[int]]) -> None:
        with self._lock:
            if self._waiting and self._waiting[1] is future:
                self._waiting = None


class Feeds:
    """A feed lasts while its request or its reader holds it, and either may come first. For one thread."""

    def __init__(self) -> None:
        self._feeds: weakref.WeakValueDictionary[str, Feed] = weakref.WeakValueDictionary()

    def named(self, name: str) -> Feed:
        return self._feeds.setdefault(name, Feed())

    def after(self, cursor: Cursor) -> Future[list[int]]:
        return self.named(cursor.feed).after(cursor.known)
