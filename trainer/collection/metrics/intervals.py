"""95% intervals for a mean over prompts, which also hold with few prompts and at the ends of the scale.

Each bound is that of a Bayesian bootstrap to which one more prompt is added, with the most extreme value possible.
The bootstrap's distribution is taken to be the beta distribution with its range, mean and variance. For zeros and ones
that is exact, and gives the Clopper-Pearson interval.
"""

import math
from typing import NamedTuple

import numpy as np

from workers.tokens.arrays import Floats

_TAIL = 0.025
_GRID = np.linspace(-16, 16, 4001)  # In standard deviations.


class Span(NamedTuple):
    low: float
    high: float


def scale_of(values: Floats) -> Span:
    """What a sample can score, as far as these show it. Past -1 or 1, there may be values as far out again."""
    lowest = min(float(values.min()), 0.0)
    highest = max(float(values.max()), 1.0)
    if highest == 1 and lowest >= -1:
        return Span(-1.0 if lowest < 0 else 0.0, 1.0)
    width = highest - lowest
    return Span(lowest - width, highest + width)


def interval(values: Floats, scale: Span, weights: Floats | None = None) -> Span:
    """Of the weighted mean of the values, one for each prompt. Unequal weights count as fewer prompts."""
    counts = np.ones(len(values)) if weights is None else weights * weights.sum() / (weights @ weights)
    low = 0.0 - _upper_bound(-values, counts, -scale.low)  # A plain minus would give -0.0.
    return Span(low, _upper_bound(values, counts, scale.high))


def _upper_bound(values: Floats, counts: Floats, limit: float) -> float:
    lowest = float(values.min())
    if lowest >= limit:
        return limit
    shares = np.append((values - lowest) / (limit - lowest), 1.0)
    counts = np.append(counts, 1.0)
    mean = float(np.average(shares, weights=counts))
    variance = float(np.average((shares - mean) ** 2, weights=counts) / (counts.sum() + 1))
    size = mean * (1 - mean) / variance - 1
    return lowest + (limit - lowest) * _beta_quantile(mean * size, (1 - mean) * size, 1 - _TAIL)


def _beta_quantile(alpha: float, beta: float, level: float) -> float:
    """By adding up the density of the logit, which is smooth and has thin tails."""
    logits = math.log(alpha / beta) + math.sqrt(1 / alpha + 1 / beta) * _GRID
    log_density = alpha * logits - (alpha + beta) * np.logaddexp(0, logits)
    density = np.exp(log_density - log_density.max())
    below = (np.cumsum(density) - density / 2) / density.sum()
    return (1 + math.tanh(np.interp(level, below, logits) / 2)) / 2
