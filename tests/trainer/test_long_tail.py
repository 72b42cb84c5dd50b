"""The batch policies that do not wait for stragglers, on groups of scripted lengths."""

import dataclasses
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.checks.long_tail import epoch_problem
from configs.errors import LockstepError
from configs.schema import DataConfig, FilterGroupsConfig, LongTailConfig
from tests.support.rewards import checked_config
from tests.support.sessions import config_with, scored
from trainer.collection.launcher import StepLauncher
from trainer.collection.ledger.entries import Ledger
from trainer.collection.long_tail import policy_for
from trainer.collection.policies import Refill
from trainer.data.stream import DataPosition, PromptStream

ROW = scored("a", 0, 0).row


class Racing:
    """Stands where `Groups` would be. Each group has a random number of steps to go, and every third scores alike."""

    def __init__(self):
        self.draws, self.left = random.Random(0), {}

    def __len__(self):
        return len(self.left)

    @property
    def unfinished(self):
        return [launch for launch, _ in self.left.values()]

    def launch(self, launches):
        self.left |= {each.prompt.uid: (each, self.draws.lognormvariate(0, 2)) for each in launches}

    def take(self, count, oldest):
        assert oldest <= count <= len(self)
        by_end = sorted(self.left, key=lambda uid: self.left[uid][1])
        chosen = list(dict.fromkeys([*list(self.left)[:oldest], *by_end]))[:count]
        elapsed = max(self.left[uid][1] for uid in chosen)
        taken = [self.left.pop(uid)[0] for uid in chosen]
        self.left = {uid: (launch, left - elapsed) for uid, (launch, left) in self.left.items()}
        return [self.group_of(launch.prompt) for launch in taken]

    def cancel(self, oldest):
        return [self.left.pop(uid)[0].prompt.row for uid in list(self.left)[:oldest]]

    @staticmethod
    def group_of(prompt):
        scores = (0, prompt.row.extra_info["index"] % 3)
        return [dataclasses.replace(scored(prompt.uid, *each), row=prompt.row) for each in enumerate(scores)]


def trained(rows, size, config, epochs=2, filters=False, later=None):
    """For each step: the rows' numbers, the ages of their groups, the epoch and the metrics."""
    rows = [dataclasses.replace(ROW, extra_info={"index": index}) for index in range(rows)]
    stream = PromptStream(rows, DataConfig(train_batch_size=size, shuffle=False), DataPosition())
    groups, ledger, steps = Racing(), Ledger(rows), []
    policy = policy_for(size, config)
    if filters:
        policy = Refill(size, FilterGroupsConfig(True), lambda size: policy_for(size, config))
    drops = filters or config.max_off_policy_strategy == "drop"
    total = stream.batches_left(epochs)
    for step in range(1, total + 1):
        policy = policy_for(size, later) if later and step > 3 else policy
        filled = policy.fill(StepLauncher(step, stream, ledger, groups, None if drops else epochs, None), {})
        assert len(filled.groups) == size
        numbers = [group[0].row.extra_info["index"] for group in filled.groups]
        ages = [step + 1 - int(group[0].session.id.uid.partition("-")[0]) for group in filled.groups]
        steps.append((numbers, ages, stream.position.epoch, filled.metrics))
        resumed = PromptStream(rows, stream._config, dataclasses.replace(stream.position, unfinished=len(groups)))
        assert drops or resumed.batches_left(epochs) == total - step
    return steps


SIZES = st.tuples(st.integers(1, 6), st.integers(4, 9), st.integers(0, 5))


@given(SIZES, st.floats(0.05, 1))
def test_defer_trains_every_prompt_once_in_its_epoch_and_always_afresh(sizes, ratio):
    size, batches, spare = sizes
    steps = trained(size * batches + spare % size, size, LongTailConfig("defer", ratio))
    for epoch in (0, 1):
        own = [number for numbers, _, in_epoch, _ in steps if in_epoch == epoch for number in numbers]
        assert sorted(own) == list(range(size * batches))
    assert {age for _, ages, _, _ in steps for age in ages} == {1}
    assert steps[0][3]["rollout/long_tail/deferred_groups"] > 0


@given(SIZES, st.floats(0.05, 3), st.integers(0, 3))
def test_partial_trains_every_prompt_once_for_each_epoch_within_the_bound(sizes, ratio, slack):
    size, batches, spare = sizes
    limit = int(-(-ratio // 1)) + 1 + slack
    steps = trained(size * batches + spare % size, size, LongTailConfig("partial", ratio, limit))
    assert Counter(number for numbers, *_ in steps for number in numbers) == dict.fromkeys(range(size * batches), 2)
    assert 1 < max(age for _, ages, _, _ in steps for age in ages) <= limit


def test_a_lower_threshold_after_a_resume_loses_no_prompt():
    steps = trained(96, 8, LongTailConfig("partial", 2, 8), epochs=1, later=LongTailConfig("partial", 1, 2))
    assert sorted(number for numbers, *_ in steps for number in numbers) == list(range(96))
    assert steps[3][3]["training/off_policy/evicted_samples"] > 0


def test_drop_gives_up_and_counts_the_groups_that_are_too_old():
    steps = trained(40, 4, LongTailConfig("partial", 1, 2, "drop"), epochs=1)
    assert max(age for _, ages, _, _ in steps for age in ages) == 2
    assert sum(metrics["training/off_policy/evicted_samples"] for *_, metrics in steps) > 0


@pytest.mark.parametrize("mode", ["defer", "partial"])
def test_the_filter_fills_its_batch_from_rounds_of_either_mode(mode):
    steps = trained(40, 4, LongTailConfig(mode, 0.5, 3), filters=True)
    assert all(number % 3 for numbers, *_ in steps for number in numbers)
    assert max(metrics["train/num_gen_batches"] for *_, metrics in steps) > 1
    assert max(age for _, ages, _, _ in steps for age in ages) in ((1,) if mode == "defer" else (2, 3))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mode": "defer", "extra_ratio": 1.5}, "at most 1 with mode=defer"),
        ({"mode": "defer", "extra_ratio": 0}, "must be above 0"),
        ({"mode": "partial", "extra_ratio": 2, "max_off_policy_threshold": 2}, "more groups than 2 step"),
        ({"mode": "later"}, "one of wait, defer, partial"),
    ],
)
def test_a_ratio_out_of_range_is_refused(settings, cause):
    with pytest.raises(LockstepError, match=cause):
        checked_config({f"rollout.long_tail.{key}": value for key, value in settings.items()})


def test_an_epoch_must_hold_the_extras():
    config = config_with({"rollout.long_tail.mode": "defer", "data.train_batch_size": 30})
    assert "launches 38 prompts" in epoch_problem(config, 59) and epoch_problem(config, 60) is None
    assert LongTailConfig("defer", 0.1).extra_groups(30) == 3


def test_verls_keys_select_partial_and_its_stale_tokens_are_weighed():
    keys = {"trainer_mode": "colocate_async", "colocate_async.num_warmup_batches": 2}
    keys["sampler.max_off_policy_threshold"] = 4
    config = config_with({f"trainer.v1.{key}": value for key, value in keys.items()})
    assert config.actor_rollout_ref.rollout.long_tail == LongTailConfig("partial", 2, 4, "drop")
    assert config.algorithm.rollout_correction.rollout_is == "token"
    bypassing = config_with({"rollout.long_tail.mode": "partial", "algorithm.rollout_correction.bypass_mode": True})
    assert bypassing.algorithm.rollout_correction.rollout_is is None
    with pytest.raises(LockstepError, match=r"which long_tail.mode=partial needs"):
        checked_config({"rollout.long_tail.mode": "partial", "rollout.top_p": 0.9})
