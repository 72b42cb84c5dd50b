"""The estimates of validation and evaluation, against plain code, and how often their intervals hold the truth."""

import collections
import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward.score import Score
from tests.support.sessions import scored
from trainer.collection.metrics.estimates import majority_at_k, paired_difference, series_of
from trainer.collection.metrics.intervals import Span, interval, scale_of
from trainer.collection.metrics.validation import validation_metrics
from trainer.collection.metrics.variables import Samples

UNIT = Span(0.0, 1.0)


def binomial(count, chance, successes):
    return math.comb(count, successes) * chance**successes * (1 - chance) ** (count - successes)


def of_successes(successes, count):
    return interval((np.arange(count) < successes).astype(float), UNIT)


@pytest.mark.parametrize("count", [1, 2, 7, 30, 500])
def test_zeros_and_ones_get_the_bounds_at_which_the_binomial_tails_are_2_5_percent(count):
    for successes in {0, 1, count // 3, count - 1, count}:
        low, high = of_successes(successes, count)
        chances = [[binomial(count, bound, each) for each in range(count + 1)] for bound in (low, high)]
        assert sum(chances[0][successes:]) == pytest.approx(0.025, abs=2e-5) if successes else low == 0
        assert sum(chances[1][: successes + 1]) == pytest.approx(0.025, abs=2e-5) if successes < count else high == 1


def test_other_values_get_nearly_the_bounds_of_the_bootstrap_itself():
    draws = np.random.default_rng(0)
    for values in (draws.binomial(8, draws.beta(0.5, 1, 40)) / 8, draws.random(10), np.full(12, 0.3)):
        weights = draws.dirichlet(np.ones(len(values) + 1), 40_000)
        plain = [np.quantile(weights @ [*values, end], level) for end, level in [(0, 0.025), (1, 0.975)]]
        assert interval(values, UNIT) == pytest.approx(plain, abs=0.05 * (plain[1] - plain[0]))


@given(st.lists(st.floats(-1e30, 1e30) | st.floats(0, 1) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=6))
def test_an_interval_holds_its_mean_and_has_a_width(numbers):
    values = np.array(numbers)
    scale = scale_of(values)
    low, high = interval(values, scale)
    assert scale.low <= low <= values.mean() <= high <= scale.high and low < high


def plain_majority(values, votes):
    tally = collections.Counter(vote for vote in votes if vote is not None)
    winners = [vote for vote, count in tally.items() if count == max(tally.values())] or [None]
    return np.mean([np.mean([v for v, own in zip(values, votes, strict=True) if own == vote]) for vote in winners])


@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from(["a", "b", "c", None])), min_size=1, max_size=7), st.data())
def test_majority_at_k_is_the_mean_over_all_subsets(samples, data):
    k = data.draw(st.integers(1, len(samples)))
    expected = np.mean([plain_majority(*zip(*subset, strict=True)) for subset in itertools.combinations(samples, k)])
    values, votes = zip(*samples, strict=True)
    assert majority_at_k(np.array(values), votes, k) == pytest.approx(expected)


def test_majority_at_k_is_unbiased_where_the_subsets_are_too_many_to_list():
    draws = np.random.default_rng(0)
    outcomes = draws.random((2000, 16)) < 0.7
    estimate = np.mean([majority_at_k(own.astype(float), own.tolist(), 7) for own in outcomes])
    # Drawn with replacement, as for maj@k, it would be 0.83.
    assert estimate == pytest.approx(sum(binomial(7, 0.7, right) for right in range(4, 8)), abs=0.012)


# A prompt is one of a few kinds, each with its chance of a right answer. Wrong answers are one of two.
POPULATIONS = {
    "mixed": [0.0, 0.1, 0.5, 0.9, 1.0],
    "nearly never": [0.0] * 19 + [0.6],
    "nearly always": [1.0] * 29 + [0.0],
    "all alike": [0.4],
}
SAMPLES = 4


def true_value(chances, kind, k):
    """By going through every k answers that a prompt can get."""
    total = 0.0
    for chance, votes in itertools.product(chances, itertools.product("rab", repeat=k)):
        values = [float(vote == "r") for vote in votes]
        value = {"mean": np.mean(values), "pass": max(values), "majority": plain_majority(values, votes)}[kind]
        total += value * math.prod(chance if vote == "r" else (1 - chance) / 2 for vote in votes)
    return total / len(chances)


def simulated(draws, chances):
    """For prompts with these chances, the votes of their samples, as in `rrab`."""
    shape = (*chances.shape, SAMPLES)
    votes = np.where(draws.random(shape) < chances[..., None], "r", draws.choice(["a", "b"], shape))
    return votes.view(f"U{SAMPLES}")[..., 0].tolist()


def coverages(population, count, trials):
    """The share of trials whose interval holds the truth, for each statistic and for its paired difference."""
    draws = np.random.default_rng(0)
    before = np.array(POPULATIONS[population])
    after = np.append(before[:-1] ** 0.8, 0.9)
    kinds = draws.integers(len(before), size=(trials, count))
    outcomes = list(zip(simulated(draws, before[kinds]), simulated(draws, after[kinds]), strict=True))
    every_group = [
        Samples("".join(votes), [{"acc": vote == "r", "pred": vote} for vote in votes])
        for votes in itertools.product("rab", repeat=SAMPLES)
    ]
    shares = {}
    for series in series_of(every_group):
        truth = true_value(before, series.kind, series.size)
        gain = true_value(after, series.kind, series.size) - truth
        held = []
        for trial in outcomes:
            one, other = (of_groups(series, side) for side in trial)
            alone = one.estimate()
            paired = paired_difference(one, other, list(one.by_key))
            held.append([alone.low <= truth <= alone.high, paired.low <= gain <= paired.high])
        shares[series.statistic], shares[f"difference of {series.statistic}"] = np.mean(held, 0)
    return shares


def of_groups(series, groups):
    return dataclasses.replace(series, by_key={place: series.by_key[votes] for place, votes in enumerate(groups)})


@pytest.mark.parametrize("population", ["mixed", "nearly never"])
def test_every_interval_covers_with_a_few_prompts(population):
    shares = coverages(population, 8, 150)
    assert {"mean@4", "pass@2", "majority@4", "difference of pass@4"} <= shares.keys()
    assert min(shares.values()) >= 0.95, shares


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 30, 100])
@pytest.mark.parametrize("population", POPULATIONS)
def test_every_interval_covers(population, count):
    shares = coverages(population, count, 600)
    print(f"{population}, {count} prompts: from {min(shares.values()):.1%} to {max(shares.values()):.1%}")
    assert min(shares.values()) >= 0.95, shares


@pytest.mark.slow
@pytest.mark.parametrize("count", [10, 40])
def test_the_difference_of_right_and_wrong_covers_for_any_chances(count):
    """Without a simulation: every outcome is weighed by its chance."""
    bounds = {}
    for gained, lost in itertools.product(range(count + 1), repeat=2):
        if gained + lost <= count:
            values = np.repeat([1.0, -1.0, 0.0], [gained, lost, count - gained - lost])
            bounds[gained, lost] = interval(values, Span(-1.0, 1.0))
    for up, down in itertools.product([0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5], repeat=2):
        held = [outcome for outcome, (low, high) in bounds.items() if low <= up - down <= high]
        assert sum(binomial(count, up, a) * binomial(count - a, down / (1 - up), b) for a, b in held) >= 0.95


@pytest.mark.parametrize("count", [5, 50])
@pytest.mark.parametrize(("shape", "mean"), [("normal", 0), ("exponential", 4), ("poisson", 4)])
def test_scores_on_a_scale_of_their_own_are_covered_too(shape, mean, count):
    draws = np.random.default_rng(0)
    trials = draws.normal(0, 4, (400, count)) if shape == "normal" else getattr(draws, shape)(4.0, (400, count))
    bounds = [interval(values, scale_of(values)) for values in trials.astype(float)]
    assert np.mean([low <= mean <= high for low, high in bounds]) >= 0.95


def test_an_interval_is_not_much_wider_than_it_must_be():
    values = np.random.default_rng(0).binomial(16, 0.4, 500) / 16
    low, high = interval(values, UNIT)
    assert high - low < 1.15 * 2 * 1.96 * values.std() / math.sqrt(500)


def answered(uid, truth, score):
    session = scored(uid, 0, score)
    return dataclasses.replace(session, row=dataclasses.replace(session.row, ground_truth=truth))


def logged_interval(sessions):
    metrics = validation_metrics(sessions)
    return [metrics[f"val-interval/toy/reward/mean@1/{end}"] for end in ("low", "high")]


def test_validation_logs_the_interval_and_copies_of_a_row_do_not_narrow_it():
    once = [answered(f"u{number}", number, float(number < 3)) for number in range(10)]
    copied = [answered(f"u{number}", number % 10, float(number % 10 < 3)) for number in range(320)]
    assert logged_interval(once) == logged_interval(copied) == pytest.approx([0.0667, 0.6525], abs=1e-4)


def test_a_sample_that_no_reward_applies_to_is_in_no_figure():
    sessions = [answered(f"u{number}", number, 1.0) for number in range(3)]
    unscored = dataclasses.replace(answered("other", 9, 0), score=Score(0.0, dropped=True, applies=False))
    assert validation_metrics([*sessions, unscored])["val-core/toy/reward/mean@1"] == 1
    assert logged_interval([*sessions, unscored]) == logged_interval(sessions)
    assert not [name for name in validation_metrics([unscored]) if "/toy/reward/mean" in name]
