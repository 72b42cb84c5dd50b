"""Gathers what is wrong with the data, so that one start reports it all."""

from configs.errors import LockstepError

LISTED = 10


class BadRows:
    def __init__(self, key: str) -> None:
        self.count, self._key = 0, key
        self._messages: dict[object, list[str]] = {}

    def add(self, file: object, message: str) -> None:
        self.count += 1
        if len(own := self._messages.setdefault(file, [])) < LISTED:
            own.append(message)

    def raise_any(self) -> None:
        """Files take turns, so that one whose every row is bad does not hide the others."""
        turns = sorted(
            (turn, place, message)
            for place, messages in enumerate(self._messages.values())
            for turn, message in enumerate(messages)
        )
        listed = [message for _, _, message in sorted(turns[:LISTED], key=lambda turn: turn[1])]
        if self.count == 1:
            raise LockstepError(listed[0])
        if self.count:
            rest = [f"... and {self.count - LISTED:,} more."] if self.count > LISTED else []
            raise LockstepError("\n  ".join([f"{self._key} has {self.count:,} problems:", *listed, *rest]))
