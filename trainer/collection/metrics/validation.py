"""Validation statistics: computed over each prompt's N responses, then averaged over the prompts."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from reward.score import Score
from trainer.collection.metrics.sessions import outcome_metrics
from trainer.collection.scored import ScoredSession
from trainer.step_log import Metrics, spread
from workers.tokens.arrays import Floats, Ints

_DRAWS = 1000
_HEADLINES = ("mean", "best", "maj", "pass")


def validation_metrics(sessions: Sequence[ScoredSession]) -> Metrics:
    """A session counts once, with the score of its final output."""
    by_source = defaultdict(list)
    for scored in sessions:
        by_source[scored.row.data_source].append(scored)
    metrics = spread("val-aux/num_turns", [scored.session.num_turns for scored in sessions])
    for source, own in by_source.items():
        prompts = defaultdict(list)
        for scored, variables in zip(own, _variables([scored.score for scored in own]), strict=True):
            prompts[scored.session.id.uid].append(variables)
        metrics |= _source_metrics(source, list(prompts.values()))
        metrics |= outcome_metrics(own, f"eval/{source}/", f"eval/{source}/reward/")
    return metrics


def _variables(scores: Sequence[Score]) -> list[dict[str, Any]]:
    """What a failure left open counts as 0, or as the lowest value seen if that is less. So it never helps a score."""
    samples = [_variables_of(score) for score in scores]
    floors = _floors(samples)
    filled = []
    for score, sample in zip(scores, samples, strict=True):
        if score.error or score.dropped:
            # The number from reward.on_error is among the values, so a failure's reward is never above it either.
            known = {name: value for name, value in sample.items() if name != "reward"}
            filled.append(floors | known)
        else:
            filled.append(sample)
    return filled


def _variables_of(score: Score) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for key, value in score.extras.items():
        name = "extra_reward" if key == "reward" else key
        variables[name] = value
    if not score.dropped:
        variables["reward"] = score.value
    return variables


def _floors(samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    floors: dict[str, Any] = {}
    for sample in samples:
        for name in _numeric_names(sample):
            floors[name] = min(floors.get(name, 0), sample[name])
    if any("pred" in sample for sample in samples):
        floors["pred"] = "[FAILED]"
    return floors


def _numeric_names(sample: dict[str, Any]) -> list[str]:
    return [name for name, value in sample.items() if _is_number(value)]


def _source_metrics(source: str, prompts: list[list[dict[str, Any]]]) -> Metrics:
    groups_with = defaultdict(list)  # Names may differ in every row.
    for group in prompts:
        names: set[str] = set()
        for sample in group:
            names.update(_numeric_names(sample))
        for name in names:
            groups_with[name].append(group)
    core = "acc" if "acc" in groups_with else "reward"
    largest = max(map(len, prompts))
    metrics = {}
    for name in sorted(groups_with.keys() - {"pred"}):
        series = _statistics_by_prompt(name, groups_with[name], with_pass=name == core)
        for statistic, per_prompt in series.items():
            kind, _, size = statistic.partition("/")[0].partition("@")
            is_headline = name == core and kind in _HEADLINES and int(size) == largest
            section = "val-core" if is_headline else "val-aux"
            metrics[f"{section}/{source}/{name}/{statistic}"] = float(np.mean(per_prompt))
    return metrics


def _statistics_by_prompt(name: str, groups: list[list[dict[str, Any]]], with_pass: bool) -> dict[str, list[float]]:
    series = defaultdict(list)
    for group in groups:
        present = [sample for sample in group if _is_number(sample.get(name))]
        values = np.array([sample[name] for sample in present], np.float64)
        votes = [sample.get("pred") for sample in present]
        for statistic, value in _statistics(values, votes, len(group), with_pass).items():
            series[statistic].append(value)
    return series


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _statistics(values: Floats, votes: list[Any], responses: int, with_pass: bool) -> Metrics:
    """`values` may be fewer than `responses` where some samples lack the variable. The names keep `responses`."""
    statistics = {f"mean@{responses}": float(values.mean())}
    if responses == 1:
        return statistics
    statistics[f"std@{responses}"] = float(values.std())
    sizes = [*(2**power for power in range(1, math.ceil(math.log2(responses)))), responses]
    voters = [index for index, vote in enumerate(votes) if vote is not None]
    for size in sizes:
        draws = _bootstrap_draws(len(values), size)
        samples = {"best": values[draws].max(1), "worst": values[draws].min(1)}
        if voters:
            majority = _majority(_bootstrap_draws(len(voters), size), [votes[index] for index in voters])
            samples["maj"] = values[voters][majority]
        for kind, sample in samples.items():
            statistics |= {f"{kind}@{size}/mean": float(sample.mean()), f"{kind}@{size}/std": float(sample.std())}
    if with_pass:
        statistics |= {f"pass@{size}": pass_at_k(values, min(size, len(values))) for size in [1, *sizes]}
    return statistics


def pass_at_k(values: Floats, k: int) -> float:
    """The mean, over all subsets of k responses, of the best. For zeros and ones it is the unbiased pass@k."""
    subsets = math.comb(len(values), k)
    return sum(value * (math.comb(below, k - 1) / subsets) for below, value in enumerate(np.sort(values).tolist()))


@functools.cache
def _bootstrap_draws(count: int, size: int) -> Ints:
    """verl's draws, with replacement, but from a generator of their own."""
    return np.random.RandomState(42).choice(count, (_DRAWS, size))


def _majority(draws: Ints, votes: list[Any]) -> Ints:
    """For each draw, its first response that has the commonest vote."""
    numbers: dict[str, int] = {}
    drawn = np.array([numbers.setdefault(repr(vote), len(numbers)) for vote in votes])[draws]
    each_draw = np.arange(len(draws))
    tallies = np.zeros((len(draws), len(numbers)), np.int64)
    np.add.at(tallies, (each_draw[:, None], drawn), 1)
    return draws[each_draw, np.take_along_axis(tallies, drawn, 1).argmax(1)]
