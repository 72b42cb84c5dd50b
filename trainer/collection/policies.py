"""Batch policies: which prompts a step launches, and which of their groups it trains on."""

import math
from collections.abc import Mapping, Sequence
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
    """A policy's handle on one step. A group that it neither takes nor cancels can be taken in a later step."""

    step: int
    epoch_size: int
    ledger: Ledger  # As the step before left it. Every group that is taken goes into it, trained on or not.

    def draw(self, count: int) -> list[Row]:
        """The next rows of the training data, in the run's own order."""

    def places_in(self, file: int) -> Ints:
        """Where the rows of that item of `data.train_files` are in the ledger."""

    def launch(self, rows: Sequence[Row]) -> None:
        """A group's uid, and so its seeds, follow from the step and from how many were launched in it before."""

    def take(self, count: int) -> list[Group]:
        """Waits for the next groups to finish. They are scored, and in the order of their launch."""

    def cancel(self) -> list[Row]:
        """Gives up the groups that are not yet taken."""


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
        launcher.launch(launcher.draw(self.size))
        return Filled(launcher.take(self.size))


@dataclass(frozen=True)
class Refill:
    """DAPO's: it drops the groups whose sessions all score alike, and draws until the batch is full."""

    size: int
    config: FilterGroupsConfig

    def fill(self, launcher: Launcher, state: Mapping[str, Any]) -> Filled:
        round_size = min(self.config.gen_batch_size or self.size, launcher.epoch_size)
        max_rounds = self._max_rounds(round_size, launcher.epoch_size)
        informative: list[Group] = []
        for rounds in range(1, max_rounds + 1):
            launcher.launch(launcher.draw(round_size))
            informative += [group for group in launcher.take(round_size) if is_informative(group, self.config.metric)]
            if len(informative) >= self.size:
                samples = len(informative[0])
                metrics: Metrics = {
                    "training/filter_groups/evicted_samples": (rounds * round_size - len(informative)) * samples,
                    "training/filter_groups/discarded_surplus_samples": (len(informative) - self.size) * samples,
                    "train/num_gen_batches": rounds,
                }
                return Filled(informative[: self.size], metrics)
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


def policy_for(size: int, filter_groups: FilterGroupsConfig) -> BatchPolicy:
    return Refill(size, filter_groups) if filter_groups.enable else WholeBatch(size)
