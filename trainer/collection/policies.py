"""Batch policies: which prompts a step launches, and which of their groups it trains on."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from configs.errors import LockstepError
from configs.schema import FilterGroupsConfig
from configs.sections import ROLLOUT
from rollout.prompts import Row
from trainer.collection.ledger.entries import Ledger
from trainer.collection.scored import Group
from trainer.collection.variation import is_informative
from trainer.step_log import Metrics
from workers.tokens.arrays import Ints

_KEY = "algorithm.filter_groups"
_MIN_ROUNDS = 10


class Launcher(Protocol):
    """A policy's handle on one step. A group that it neither takes nor cancels goes on under newer weights."""

    step: int
    ledger: Ledger  # As the step before left it. Every group that is taken goes into it, trained on or not.

    @property
    def epoch_size(self) -> int: ...

    @property
    def is_last_epoch(self) -> bool:
        """Never true if epochs count in steps."""

    @property
    def deferred(self) -> int:
        """The rows that wait to be recalled."""

    @property
    def ages(self) -> list[int]:
        """Of the groups that are launched and not yet taken, the oldest first: the steps that each has been in."""

    def draw(self, count: int) -> list[Row]:
        """The next rows of the training data, in the run's own order. If the epoch has too few, a new one begins."""

    def left_in_epoch(self, size: int) -> int:
        """The rows to draw so that, with the deferred and the launched, the epoch has only batches of this size."""

    def begin_epoch(self) -> None: ...

    def defer(self, rows: Sequence[Row]) -> None:
        """Their queue is in the checkpoint."""

    def recall(self, count: int) -> list[Row]:
        """Up to that many deferred rows, the oldest first."""

    def places_in(self, file: int) -> Ints:
        """Where the rows of that item of `data.train_files` are in the ledger."""

    def launch(self, rows: Sequence[Row]) -> None:
        """A group's uid, and so its seeds, follow from the step and from how many were launched in it before."""

    def take(self, count: int, oldest: int = 0) -> list[Group]:
        """That many of the oldest groups, and then the next to finish. They are scored, and in the order of launch."""

    def cancel(self, oldest: int | None = None) -> list[Row]:
        """Gives up the groups that are not yet taken, or only that many of the oldest."""


@dataclass(frozen=True)
class Filled:
    groups: list[Group]
    metrics: Metrics = field(default_factory=dict)
    state: Mapping[str, Any] = field(default_factory=dict)  # Plain JSON values, for the next step and the checkpoint.


class BatchPolicy(Protocol):
    def fill(self, launcher: Launcher, state: Mapping[str, Any]) -> Filled:
        """`state` is what it returned for the step before, also after a resume. It is empty at first."""


@dataclass(frozen=True)
class WholeBatch:
    size: int

    def fill(self, launcher: Launcher, state: Mapping[str, Any]) -> Filled:
        rows = launcher.recall(self.size)
        if len(rows) < self.size:
            rows += launcher.draw(self.size - len(rows))
        launcher.launch(rows)
        return Filled(launcher.take(self.size))


@dataclass(frozen=True)
class Refill:
    """DAPO's: it drops the groups whose sessions all score alike, and draws until the batch is full."""

    size: int
    config: FilterGroupsConfig
    policy_for: Callable[[int], BatchPolicy] = WholeBatch  # It fills a round of that size. Its metrics are counts.

    def fill(self, launcher: Launcher, state: Mapping[str, Any]) -> Filled:
        round_size = self.config.round_size(self.size, launcher.epoch_size)
        max_rounds = self._max_rounds(round_size, launcher.epoch_size)
        informative: list[Group] = []
        counts: Counter[str] = Counter()
        for rounds in range(1, max_rounds + 1):
            filled = self.policy_for(round_size).fill(launcher, state)
            state = filled.state
            counts.update(filled.metrics)
            informative += [group for group in filled.groups if is_informative(group, self.config.metric)]
            if len(informative) >= self.size:
                samples = len(informative[0])
                metrics: Metrics = {
                    "training/filter_groups/evicted_samples": (rounds * round_size - len(informative)) * samples,
                    "training/filter_groups/discarded_surplus_samples": (len(informative) - self.size) * samples,
                    "train/num_gen_batches": rounds,
                }
                return Filled(informative[: self.size], metrics | dict(counts), state)
        raise LockstepError(
            f"Step {launcher.step}: after {max_rounds} round(s) of {round_size} prompts, only {len(informative)} of "
            f"the {self.size} groups that a batch needs vary in {self.config.metric or 'their reward'}. The prompts "
            f"are too easy or too hard for this model. Raise {_KEY}.max_num_gen_batches or {ROLLOUT}.n, or turn the "
            "filter off."
        )

    def _max_rounds(self, round_size: int, epoch_size: int) -> int:
        if self.config.max_num_gen_batches > 0:
            return self.config.max_num_gen_batches
        return max(math.ceil(epoch_size / round_size), _MIN_ROUNDS * math.ceil(self.size / round_size))
