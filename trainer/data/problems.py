"""Gathers what is wrong with the data, so that one start reports it all."""

import itertools

from configs.errors import LockstepError

LISTED = 10


class BadRows:
    def __init__(self, key: str) -> None:
        self.count = 0
        self._key = key
        self._messages_by_file: dict[object, list[str]] = {}

    def add(self, file: object, message: str) -> None:
        self.count += 1
        messages = self._messages_by_file.setdefault(file, [])
        if len(messages) < LISTED:
            messages.append(message)

    def raise_any(self) -> None:
        if self.count == 0:
            return
        listed = self._listed()
        if self.count == 1:
            raise LockstepError(listed[0])
        lines = [f"{self._key} has {self.count:,} problems:", *listed]
        if self.count > LISTED:
            lines.append(f"... and {self.count - LISTED:,} more.")
        raise LockstepError("\n  ".join(lines))

    def _listed(self) -> list[str]:
        """Files take turns for the places, so that one whose every row is bad does not hide the others."""
        chosen: dict[object, list[str]] = {file: [] for file in self._messages_by_file}
        places_left = LISTED
        for turn in range(LISTED):
            for file, messages in self._messages_by_file.items():
                if places_left and turn < len(messages):
                    chosen[file].append(messages[turn])
                    places_left -= 1
        return list(itertools.chain.from_iterable(chosen.values()))
