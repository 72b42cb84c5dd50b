"""The statistics that come with an interval: the mean, and the unbiased pass@k and majority@k."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from trainer.collection.metrics.intervals import Span, interval, scale_of
from trainer.collection.metrics.variables import Samples, core_variable, is_number
from workers.tokens.arrays import Floats

_MAX_SUBSETS = 1000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    prompts: int  # Different ones.


@dataclass(frozen=True)
class Series:
    """One statistic of one variable, for each group of a data source that has a value."""

    variable: str
    kind: str
    size: int
    scale: Span
    by_key: dict[str, list[float]] = field(default_factory=dict)  # A value for each copy of the prompt.

    @property
    def statistic(self) -> str:
        return f"{self.kind}@{self.size}"

    def of_prompt(self, key: str) -> float:
        return math.fsum(self.by_key[key]) / len(self.by_key[key])

    def estimate(self) -> Estimate:
        """The mean is over the rows. Copies of a prompt are no further prompts, so they are one in the interval."""
        values = np.array([self.of_prompt(key) for key in self.by_key])
        copies = np.array([len(own) for own in self.by_key.values()], np.float64)
        mean = float(np.mean(list(itertools.chain.from_iterable(self.by_key.values()))))
        return Estimate(mean, *interval(values, self.scale, copies), len(values))


def paired_difference(before: Series, after: Series, keys: Sequence[str]) -> Estimate:
    """Over these prompts, each once."""
    width = max(before.scale.high, after.scale.high) - min(before.scale.low, after.scale.low)
    differences = np.array([after.of_prompt(key) - before.of_prompt(key) for key in keys])
    return Estimate(float(differences.mean()), *interval(differences, Span(-width, width)), len(keys))


def series_of(groups: Sequence[Samples], further_sizes: Sequence[int] = ()) -> list[Series]:
    """Those of the core variable, its mean first, and then the mean reward."""
    core = core_variable(groups)
    series = _series_of(core, groups, further_sizes, only_mean=False)
    if core != "reward":
        series += _series_of("reward", groups, (), only_mean=True)
    return series


def sizes_up_to(samples: int) -> list[int]:
    """The powers of two from 2, and then that number."""
    return [*(2**power for power in range(1, math.ceil(math.log2(samples)))), samples]


def pass_at_k(values: Floats, k: int) -> float:
    """The mean, over all subsets of k responses, of the best. For zeros and ones it is the unbiased pass@k."""
    subsets = math.comb(len(values), k)
    return sum(value * (math.comb(below, k - 1) / subsets) for below, value in enumerate(np.sort(values).tolist()))


def majority_at_k(values: Floats, votes: Sequence[Any], k: int) -> float:
    """The mean, over subsets of k responses, of the value of the commonest vote. Tied votes share the win.

    None is no vote. A subset without any gets the mean of its values.
    """
    numbers: dict[str, int] = {}
    codes = np.array([numbers.setdefault(repr(vote), len(numbers)) for vote in votes])
    agrees = (codes[:, None] == codes) & np.array([vote is not None for vote in votes])
    members = _subsets(len(values), k)
    support = (members @ agrees) * members
    winners = members * (support == support.max(1, keepdims=True))
    return float(np.mean(winners @ values / winners.sum(1)))


@functools.cache
def _subsets(count: int, size: int) -> Floats:
    """As rows of zeros and ones. Where they are too many, a fixed choice of them is as unbiased as all."""
    if math.comb(count, size) <= _MAX_SUBSETS:
        chosen = np.array(list(itertools.combinations(range(count), size)))
    else:
        chosen = np.random.default_rng(0).random((_MAX_SUBSETS, count)).argsort(1)[:, :size]
    members = np.zeros((len(chosen), count))
    np.put_along_axis(members, chosen, 1, 1)
    return members


def _series_of(name: str, groups: Sequence[Samples], further_sizes: Sequence[int], only_mean: bool) -> list[Series]:
    samples = list(itertools.chain.from_iterable(group.variables for group in groups))
    numbers = [sample[name] for sample in samples if is_number(sample.get(name))]
    if not numbers:
        return []
    has_votes = any(sample.get("pred") is not None for sample in samples)
    found: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(dict)
    for group in groups:
        count = len(group.variables)
        sizes = []
        if count > 1 and not only_mean:
            sizes = sorted({1, *sizes_up_to(count), *(size for size in further_sizes if size <= count)})
        for kind, size, value in _statistics(name, group, sizes, has_votes):
            found[kind, size].setdefault(group.key, []).append(value)
    scale = scale_of(np.array(numbers, np.float64))
    return [Series(name, kind, size, scale, by_key) for (kind, size), by_key in found.items()]


def _statistics(name: str, group: Samples, sizes: Sequence[int], has_votes: bool) -> Iterator[tuple[str, int, float]]:
    """Over the samples that have the variable. The names keep their sizes where those are fewer."""
    present = [sample for sample in group.variables if is_number(sample.get(name))]
    if not present:
        return
    values = np.array([sample[name] for sample in present], np.float64)
    yield "mean", len(group.variables), float(values.mean())
    for size in sizes:
        yield "pass", size, pass_at_k(values, min(size, len(values)))
    if has_votes:
        votes = [sample.get("pred") for sample in present]
        for size in sizes[1:]:
            yield "majority", size, majority_at_k(values, votes, min(size, len(values)))
