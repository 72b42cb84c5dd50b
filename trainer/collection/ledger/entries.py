"""The ledger itself: an entry of fixed size for each training row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reward.score import Score
from rollout.prompts import Row
from rollout.trajectory import Session
from trainer.collection.scored import Group
from trainer.collection.variation import is_informative
from workers.tokens.arrays import Floats, Ints

Entries = NDArray[np.void]

# These are 0 until a group of the prompt has had a score.
SCORE_FIELDS = (
    "mean_score",  # Of its groups' means.
    "first_score",
    "last_score",
    "recent_variation",  # The share of its groups that varied. The latest counts as much as all before it.
    "lowest_mark",
    "highest_mark",
    "first_mark",  # The highest of its first group.
    "last_mark",
)
ENTRY = np.dtype(
    [
        ("key", np.uint64),
        ("draws", np.uint32),
        ("scored_draws", np.uint32),
        ("varied_draws", np.uint32),  # Those whose sessions differed in score.
        ("last_step", np.uint32),
        *((name, np.float32) for name in SCORE_FIELDS),
        ("mean_length", np.float32),  # Sampled tokens of a session.
        ("last_max_length", np.uint32),
    ]
)
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Draw:
    """What the ledger needs of a group. A group that is dropped can then be freed."""

    row: Row
    scores: Floats  # A session that failed, or whose scoring did, says nothing about the prompt and has none.
    marks: Floats
    lengths: Ints  # Of all its sessions.
    has_varied: bool

    @classmethod
    def of(cls, group: Group, filter_metric: str | None = None) -> "Draw":
        scores = [scored.score for scored in group if not (scored.score.dropped or scored.score.error)]
        return cls(
            group[0].row,
            np.clip([score.value for score in scores], -_LARGEST, _LARGEST),
            np.clip([mark_of(score) for score in scores], -_LARGEST, _LARGEST),
            np.array([sampled_tokens(scored.session) for scored in group]),
            len(scores) > 1 and is_informative(group, filter_metric),
        )


def mark_of(score: Score) -> float:
    """How right the answer was: the reward's `acc` if it gives one, and else its score before any length penalty."""
    accuracy = score.extras.get("acc")
    if isinstance(accuracy, int | float) and 0 <= accuracy <= 1:
        return float(accuracy)
    return score.value + score.penalty


def sampled_tokens(session: Session) -> int:
    return sum(int(np.count_nonzero(trajectory.loss_mask)) for trajectory in session.trajectories)


class _Undo(NamedTuple):
    step: int
    places: Ints
    entries: Entries  # As they were before that step.


class Ledger:
    """A row's place is its index among the training rows. `entries` and `sources` are by place."""

    def __init__(self, rows: Sequence[Row], step: int = 0) -> None:
        self.rows = rows
        self.step = step
        self.entries: Entries = np.zeros(len(rows), ENTRY)
        self.source_names = list(dict.fromkeys(row.data_source for row in rows))
        numbers = {name: number for number, name in enumerate(self.source_names)}
        smallest = np.min_scalar_type(len(numbers))
        self.sources: NDArray[Any] = np.fromiter((numbers[row.data_source] for row in rows), smallest, len(rows))
        # Rows may be equal, so each is known by its identity. A dict of those would be larger than the entries.
        self._ids = np.fromiter(map(id, rows), np.int64, len(rows))
        self._places_of_ids = np.argsort(self._ids, kind="stable").astype(np.uint32)
        self._ids.sort()
        self._undo: _Undo | None = None

    def place_of(self, row: Row) -> int | None:
        """None for a row that a batch policy has made itself."""
        at = int(np.searchsorted(self._ids, id(row)))
        if at == len(self._ids) or self._ids[at] != id(row):
            return None
        return int(self._places_of_ids[at])

    def last_length(self, row: Row) -> int | None:
        """The sampled tokens of its longest session, when it was last drawn."""
        place = self.place_of(row)
        if place is None or not self.entries["draws"][place]:
            return None
        return int(self.entries["last_max_length"][place])

    @property
    def mean_length(self) -> float:
        """Of a session, over the rows that have been drawn. 0 if none has."""
        total = self.entries["mean_length"].sum(dtype=np.float64)
        return float(total) / max(int(np.count_nonzero(self.entries["draws"])), 1)

    def record(self, step: int, draws: Sequence[Draw]) -> None:
        placed = [(self.place_of(draw.row), draw) for draw in draws]
        known = [(place, draw) for place, draw in placed if place is not None]
        places = np.array([place for place, _ in known], np.int64)
        self._undo = _Undo(step, places, self.entries[places])
        self.step = step
        for place, draw in known:
            _add(self.entries[place], step, draw)

    def rewind(self, step: int) -> None:
        """Forgets the step after that one, which an error or a stop has left incomplete."""
        if self._undo and self._undo.step > step:
            self.entries[self._undo.places] = self._undo.entries
            self.step = self._undo.step - 1
            self._undo = None


def _add(entry: Any, step: int, draw: Draw) -> None:
    if not entry["draws"]:
        entry["key"] = int(draw.row.key, 16)
    entry["draws"] += 1
    entry["last_step"] = step
    entry["mean_length"] = _mean_with(entry["mean_length"], draw.lengths.mean(), entry["draws"])
    entry["last_max_length"] = draw.lengths.max()
    if len(draw.scores):
        _add_scores(entry, draw)


def _add_scores(entry: Any, draw: Draw) -> None:
    scores = draw.scores
    marks = draw.marks
    if not entry["scored_draws"]:
        entry["recent_variation"] = draw.has_varied
        entry["first_score"] = scores.mean()
        entry["first_mark"] = entry["lowest_mark"] = entry["highest_mark"] = marks.max()
    entry["scored_draws"] += 1
    entry["varied_draws"] += draw.has_varied
    entry["mean_score"] = _mean_with(entry["mean_score"], scores.mean(), entry["scored_draws"])
    entry["last_score"] = scores.mean()
    entry["recent_variation"] = (float(entry["recent_variation"]) + draw.has_varied) / 2
    entry["lowest_mark"] = min(entry["lowest_mark"], marks.min())
    entry["highest_mark"] = max(entry["highest_mark"], marks.max())
    entry["last_mark"] = marks.max()


def _mean_with(mean: float, value: float, count: int) -> float:
    return float(mean) + (float(value) - float(mean)) / int(count)
