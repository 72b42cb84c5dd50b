"""A batch policy that passes over the prompts whose groups will probably score alike.

Each row still has its turn, in the run's own order, and keeps it with a chance that the ledger gives. A turn that is
given up goes to another row, drawn by the same chances. So a step uses as many turns as it would without a curriculum,
and epochs and `data.train_weights` mean what they did. It has no state but the ledger.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from configs.schema import CurriculumConfig, DataConfig
from rollout.prompts import Row
from trainer.collection.policies import BatchPolicy, Filled, Launcher
from workers.tokens.arrays import Floats, Ints

_CANDIDATES_PER_TURN = 256  # So that the work follows the batch and not the data set.
_DRAWS_OF_THE_CURRICULUM = 0xC0441C  # Keeps its random numbers apart from those of the shuffles.


@dataclass(frozen=True)
class Curriculum:
    inner: BatchPolicy  # It fills the batch from the rows that are chosen here.
    config: CurriculumConfig
    data: DataConfig

    def fill(self, launcher: Launcher, state: Mapping[str, Any]) -> Filled:
        choosing = _Choosing(launcher, self.config, self.data)
        filled = self.inner.fill(cast(Launcher, choosing), state)
        metrics = {"curriculum/replaced_ratio": choosing.replaced / max(choosing.turns, 1)}
        return dataclasses.replace(filled, metrics=filled.metrics | metrics)


class _Choosing:
    """A launcher that differs only in its `draw`."""

    def __init__(self, launcher: Launcher, config: CurriculumConfig, data: DataConfig) -> None:
        self.turns = 0
        self.replaced = 0
        self._launcher = launcher
        self._has_weights = bool(data.train_weights)
        self._revisit_steps = config.revisit_epochs * max(launcher.epoch_size // data.train_batch_size, 1)
        self._random = np.random.default_rng([data.seed, self.step, _DRAWS_OF_THE_CURRICULUM])
        self._chosen: list[int] = []  # The places of this step's rows so far.

    def draw(self, count: int) -> list[Row]:
        rows = self._launcher.draw(count)
        places = np.array([self.ledger.place_of(row) for row in rows], np.int64)
        is_kept = (self._random.random(count) < self._chances(places)) & ~np.isin(places, self._chosen)
        self._chosen += places[is_kept].tolist()
        given_up: dict[int | None, list[int]] = {}
        for turn in np.flatnonzero(~is_kept).tolist():
            given_up.setdefault(rows[turn].file if self._has_weights else None, []).append(turn)
        for file, turns in given_up.items():
            # Where there are too few others, a row keeps its turn after all.
            for turn, place in zip(turns, self._others(file, len(turns)), strict=False):
                self.replaced += place not in places
                rows[turn] = self.ledger.rows[place]
        self.turns += count
        return rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)

    def _others(self, file: int | None, count: int) -> list[int]:
        """Rows of that file, or of any, that this step does not have yet."""
        size = self.epoch_size if file is None else len(self.places_in(file))
        candidates: Ints = self._random.choice(size, min(size, _CANDIDATES_PER_TURN * count), replace=False)
        if file is not None:
            candidates = self.places_in(file)[candidates]
        candidates = candidates[~np.isin(candidates, self._chosen)]
        # The first to arrive in this race are a draw without replacement, in proportion to the chances.
        arrivals = self._random.standard_exponential(len(candidates)) / self._chances(candidates)
        others: list[int] = candidates[np.argsort(arrivals, kind="stable")[:count]].tolist()
        self._chosen += others
        return others

    def _chances(self, places: Ints) -> Floats:
        """1 for a new row, for one whose groups have all varied, and for one that is due to be revisited."""
        entries = self.ledger.entries
        waited = (self.step - entries["last_step"][places].astype(np.float64)) / self._revisit_steps
        chances: Floats = np.minimum(entries["recent_variation"][places] + waited**2, 1.0)
        chances[entries["draws"][places] == 0] = 1.0
        return chances
