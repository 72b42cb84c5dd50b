"""Decides which session starts next, and on which replica.

Sessions wait here, and not at a replica, until one has room. So a replica that runs dry takes the next of them, and
those that will probably be long start first.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Placement(NamedTuple):
    group: int
    session: int
    replica: int


class _Rank(NamedTuple):
    """The least starts first."""

    is_new: bool
    has_no_scout: bool
    negative_length: float
    group: int


@dataclass
class _Group:
    number: int
    waiting: list[int]
    earlier_length: int | None
    is_left_over: bool = False
    needs_scout: bool = False
    replica: int | None = None  # Where its prompt may still be cached.
    running: dict[int, int] = field(default_factory=dict)  # The replica of each session.
    longest_finished: int | None = None

    @property
    def rank(self) -> _Rank:
        """One of which nothing is known may be as long as any."""
        if self.is_left_over:
            return _Rank(False, True, 0, self.number)
        known = [length for length in (self.earlier_length, self.longest_finished) if length is not None]
        return _Rank(True, not self.needs_scout, -max(known, default=math.inf), self.number)


class Dispatcher:
    def __init__(self, replicas: int, room: int, limit: int | None) -> None:
        """`room` is the sessions of one replica, and `limit` those of all."""
        self._loads = [0] * replicas
        self._room = room
        self._limit = min(limit or replicas * room, replicas * room)
        self._groups: dict[int, _Group] = {}
        self._ranks: list[_Rank] = []  # A heap. An entry counts only while it is its group's rank.
        self.waiting = 0

    def add(self, number: int, sessions: int, earlier_length: int | None) -> None:
        """`earlier_length` is the longest session that the prompt had before."""
        self._groups[number] = _Group(number, list(range(sessions)), earlier_length)
        self.waiting += sessions
        self._rank(self._groups[number])

    def begin_step(self) -> None:
        """The groups that are left over go first, the oldest at their head. Else new ones would keep passing them."""
        for group in self._groups.values():
            group.is_left_over = True
            group.needs_scout = False
            self._rank(group)

    def send_scouts(self) -> None:
        """If not all fit, one session of each unknown group goes ahead. Its length then ranks the others."""
        if self.waiting + sum(self._loads) <= self._limit:
            return
        for group in self._groups.values():
            is_unknown = group.earlier_length is None and group.replica is None and not group.is_left_over
            if is_unknown and len(group.waiting) > 1:
                group.needs_scout = True
                self._rank(group)

    def deal(self) -> Iterator[Placement]:
        """A group's sessions start together, and so share their prompt, unless they could never all fit."""
        while group := self._next_group():
            wanted = 1 if group.needs_scout else len(group.waiting)
            replica = self._loads.index(min(self._loads))
            if group.replica is not None and self._free_at(group.replica) >= wanted:
                replica = group.replica
            count = min(wanted, self._free_at(replica))
            if count < (wanted if wanted <= min(self._room, self._limit) else 1):
                return
            starting, group.waiting = group.waiting[:count], group.waiting[count:]
            group.running |= dict.fromkeys(starting, replica)
            group.replica = replica
            group.needs_scout = False
            self._loads[replica] += count
            self.waiting -= count
            self._rank(group)
            yield from (Placement(group.number, session, replica) for session in starting)

    def note_end(self, number: int, session: int, length: int) -> bool:
        """Whether it was its group's last."""
        group = self._groups[number]
        self._loads[group.running.pop(session)] -= 1
        group.longest_finished = max(length, group.longest_finished or 0)
        self._rank(group)
        return not group.waiting and not group.running

    def remove(self, number: int) -> None:
        if group := self._groups.pop(number, None):
            self.waiting -= len(group.waiting)
            for replica in group.running.values():
                self._loads[replica] -= 1

    def _free_at(self, replica: int) -> int:
        return min(self._room - self._loads[replica], self._limit - sum(self._loads))

    def _rank(self, group: _Group) -> None:
        if group.waiting:
            heapq.heappush(self._ranks, group.rank)

    def _next_group(self) -> _Group | None:
        while self._ranks:
            group = self._groups.get(self._ranks[0].group)
            if group and group.waiting and group.rank == self._ranks[0]:
                return group
            heapq.heappop(self._ranks)
        return None
