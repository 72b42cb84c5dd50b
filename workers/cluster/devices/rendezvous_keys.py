"""The Ray actor that holds a process group's rendezvous keys. It imports no torch."""

import asyncio
import contextlib
from collections import defaultdict


class RendezvousKeys:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._is_set: dict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._is_set[key].set()

    async def get(self, keys: list[str], seconds: float) -> list[bytes] | None:
        """None if they were not all set in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while missing := self._missing(keys):
                    await self._is_set[missing[0]].wait()
                return [self._values[key] for key in keys]
        return None

    async def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, b"0")) + amount
        await self.set(key, str(total).encode())
        return total

    async def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            await self.set(key, desired)
        return self._values.get(key, expected)

    async def delete(self, key: str) -> bool:
        self._is_set[key].clear()
        return self._values.pop(key, None) is not None

    def _missing(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self._values]
