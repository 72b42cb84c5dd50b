"""Batch policies that launch more groups than they need, and do not wait for the last."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from configs.schema import LongTailConfig
from trainer.collection.policies import BatchPolicy, Filled, Launcher, WholeBatch

_DEFERRED = "rollout/long_tail/deferred_groups"


@dataclass(frozen=True)
class Defer:
    """The stragglers' prompts queue up, and are sampled afresh as a batch of their own, within their epoch."""

    size: int
    config: LongTailConfig

    def fill(self, launcher: Launcher, state: Mapping[str, Any]) -> Filled:
        size = self.size
        if launcher.deferred < size and not launcher.left_in_epoch(size):
            launcher.begin_epoch()
        left = launcher.left_in_epoch(size)
        if launcher.deferred >= size or left < size:
            return Filled(WholeBatch(size).fill(launcher, state).groups, {_DEFERRED: 0})
        launcher.launch(launcher.draw(min(size + self.config.extra_groups(size), left)))
        groups = launcher.take(size)
        stragglers = launcher.cancel()
        launcher.defer(stragglers)
        return Filled(groups, {_DEFERRED: len(stragglers)})


@dataclass(frozen=True)
class Partial:
    """The stragglers stay launched, and go on in a later step."""

    size: int
    config: LongTailConfig

    def fill(self, launcher: Launcher, state: Mapping[str, Any]) -> Filled:
        limit = self.config.max_off_policy_threshold
        evicted = launcher.cancel(oldest=sum(age > limit for age in launcher.ages))
        drops = self.config.max_off_policy_strategy == "drop"
        if not drops:  # There are any only if a resume has changed the settings. They start afresh.
            launcher.defer(evicted)
        self._top_up(launcher)
        due = 0 if drops else self._due(launcher.ages)
        return Filled(launcher.take(self.size, due), {"training/off_policy/evicted_samples": len(evicted)})

    def _top_up(self, launcher: Launcher) -> None:
        wanted = self.size + self.config.extra_groups(self.size)
        launcher.launch(launcher.recall(max(wanted - len(launcher.ages), 0)))
        while (missing := wanted - len(launcher.ages)) > 0:
            if left := launcher.left_in_epoch(self.size):
                launcher.launch(launcher.draw(min(missing, left)))
            elif launcher.is_last_epoch and len(launcher.ages) >= self.size:
                return
            else:
                launcher.begin_epoch()

    def _due(self, ages: list[int]) -> int:
        """How many of the oldest this batch must have, for later batches to hold the others in time."""
        limit = self.config.max_off_policy_threshold
        excesses = [count - self.size * (limit - age) for count, age in enumerate(ages, 1)]
        return min(max(0, *excesses), self.size)


def policy_for(size: int, config: LongTailConfig) -> BatchPolicy:
    if config.mode == "wait":
        return WholeBatch(size)
    return Defer(size, config) if config.mode == "defer" else Partial(size, config)
