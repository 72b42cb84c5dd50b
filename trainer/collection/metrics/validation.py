"""Validation statistics: computed over each prompt's N responses, then averaged over the prompts."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.collection.metrics.estimates import series_of, sizes_up_to
from trainer.collection.metrics.sessions import outcome_metrics
from trainer.collection.metrics.variables import (
    Answer,
    Samples,
    Variables,
    core_variable,
    is_number,
    numeric_names,
    samples_by_source,
)
from trainer.collection.scored import ScoredSession
from trainer.step_log import Metrics, spread
from workers.tokens.arrays import Floats, Ints

_DRAWS = 1000
_HEADLINES = ("mean", "best", "maj", "pass", "majority")


def validation_metrics(sessions: Sequence[ScoredSession]) -> Metrics:
    """A session counts once, with the score of its final output."""
    by_source = defaultdict(list)
    keys: dict[str, str] = {}
    answers = []
    for scored in sessions:
        source = scored.row.data_source
        uid = scored.session.id.uid
        if uid not in keys:
            keys[uid] = scored.row.key
        by_source[source].append(scored)
        if not scored.score.is_blank:
            answers.append(Answer(source, uid, keys[uid], scored.score))
    metrics = spread("val-aux/num_turns", [scored.session.num_turns for scored in sessions])
    for source, groups in samples_by_source(answers).items():
        metrics |= _source_metrics(source, groups)
    for source, own in by_source.items():
        metrics |= outcome_metrics(own, f"eval/{source}/", f"eval/{source}/reward/")
    return metrics


def _source_metrics(source: str, groups: list[Samples]) -> Metrics:
    core = core_variable(groups)
    largest = max(len(group.variables) for group in groups)
    figures = _verls_figures(groups)
    intervals: Metrics = {}
    for series in series_of(groups):
        estimate = series.estimate()
        figures[series.variable, series.statistic] = estimate.value
        name = f"val-interval/{source}/{series.variable}/{series.statistic}"
        intervals |= {f"{name}/low": estimate.low, f"{name}/high": estimate.high}
    metrics = {}
    for (variable, statistic), value in figures.items():
        kind, _, size = statistic.partition("/")[0].partition("@")
        is_headline = variable == core and kind in _HEADLINES and int(size) == largest
        section = "val-core" if is_headline else "val-aux"
        metrics[f"{section}/{source}/{variable}/{statistic}"] = value
    return metrics | intervals


def _verls_figures(groups: list[Samples]) -> dict[tuple[str, str], float]:
    """By variable and statistic."""
    groups_with = defaultdict(list)  # Names may differ in every row.
    for group in groups:
        names: set[str] = set()
        for sample in group.variables:
            names.update(numeric_names(sample))
        for name in names:
            groups_with[name].append(group.variables)
    figures = {}
    for name in sorted(groups_with.keys() - {"pred"}):
        for statistic, per_prompt in _statistics_by_prompt(name, groups_with[name]).items():
            figures[name, statistic] = float(np.mean(per_prompt))
    return figures


def _statistics_by_prompt(name: str, groups: list[list[Variables]]) -> dict[str, list[float]]:
    series = defaultdict(list)
    for group in groups:
        present = [sample for sample in group if is_number(sample.get(name))]
        values = np.array([sample[name] for sample in present], np.float64)
        votes = [sample.get("pred") for sample in present]
        for statistic, value in _statistics(values, votes, len(group)).items():
            series[statistic].append(value)
    return series


def _statistics(values: Floats, votes: list[Any], responses: int) -> Metrics:
    """`values` may be fewer than `responses` where some samples lack the variable. The names keep `responses`."""
    statistics = {f"mean@{responses}": float(values.mean())}
    if responses == 1:
        return statistics
    statistics[f"std@{responses}"] = float(values.std())
    voters = [index for index, vote in enumerate(votes) if vote is not None]
    for size in sizes_up_to(responses):
        draws = _bootstrap_draws(len(values), size)
        samples = {"best": values[draws].max(1), "worst": values[draws].min(1)}
        if voters:
            majority = _majority(_bootstrap_draws(len(voters), size), [votes[index] for index in voters])
            samples["maj"] = values[voters][majority]
        for kind, sample in samples.items():
            statistics |= {f"{kind}@{size}/mean": float(sample.mean()), f"{kind}@{size}/std": float(sample.std())}
    return statistics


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
