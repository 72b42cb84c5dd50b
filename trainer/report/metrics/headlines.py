"""The few figures at the top of the page, each with the steps that it is from."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from trainer.report.metrics.curves import Curve, RunCurves


class _Goal(NamedTuple):
    """Something that a run improves. Each title's braces take the groups of its pattern, which names the metrics."""

    validation: tuple[str, str]  # A title and a pattern.
    training: tuple[str, str]
    is_loss: bool


_GOALS = [
    _Goal(("Validation loss", "val/loss"), ("Training loss", "train/loss"), is_loss=True),
    _Goal(
        ("Validation, {}", r"val-core/(.*/reverse_kl/mean@\d+)"),
        ("Training reverse KL", "distillation/reverse_kl"),
        is_loss=True,
    ),
    _Goal(
        ("Validation, {}", r"val-core/(.*(?<!/reverse_kl)/mean@\d+)"),
        ("Training reward", "critic/score/mean"),
        is_loss=False,
    ),
]
_MAX_SOURCES = 6  # Per goal.
# With the factor and the unit in which each is written.
_MEDIANS = {"timing_s/step": ("Median step", 1, " s"), "perf/shared_token_ratio": ("Tokens saved by sharing", 100, "%")}


def headlines_of(run: RunCurves, runs: Sequence[RunCurves]) -> list[dict[str, Any]]:
    """A comparison has only each goal's validations, or else its figure in training."""
    headlines = []
    for goal in _GOALS:
        validations = _titles(run, *goal.validation)
        training = {} if validations and len(runs) > 1 else _titles(run, *goal.training)
        for metric, title in (validations | training).items():
            curve = run.curves[metric]
            lowest = _lowest(curve) if goal.is_loss and metric in validations else []
            headlines.append(_change(title, curve) | {"asides": lowest + _in_common(run, metric, runs)})
    if len(runs) > 1:
        return headlines
    if lengths := run.curves.get("response_length/mean"):
        headlines.append(_change("Response length", lengths))
    for metric, (title, factor, unit) in _MEDIANS.items():
        if metric in run.curves:
            curve = run.curves[metric]
            figures = [factor * median(curve.values)]
            headlines.append({"title": title, "figures": figures, "unit": unit, "steps": _span(curve, "to")})
    return headlines + _without_gradient(run)


def _titles(run: RunCurves, title: str, pattern: str) -> dict[str, str]:
    """By metric."""
    matches = list(filter(None, map(re.compile(pattern, re.DOTALL).fullmatch, run.curves)))
    return {match.string: title.format(*match.groups()) for match in matches[:_MAX_SOURCES]}


def _without_gradient(run: RunCurves) -> list[dict[str, Any]]:
    """Of all the run's tokens. A mean of the steps' shares would weigh short steps too much."""
    generated = run.curves.get("training/generated_tokens", Curve())
    useful = run.curves.get("training/tokens_with_gradient")
    if not (useful and sum(generated.values)):
        return []
    figures = [100 * (1 - sum(useful.values) / sum(generated.values))]
    return [{"title": "Tokens that gave no gradient", "figures": figures, "unit": "%", "steps": _span(generated, "to")}]


def _change(title: str, curve: Curve) -> dict[str, Any]:
    figures = curve.values if len(curve.values) == 1 else [curve.values[0], curve.values[-1]]
    return {"title": title, "figures": figures, "unit": "", "steps": _span(curve, "→")}


def _span(curve: Curve, between: str) -> str:
    first, last = curve.steps[0], curve.steps[-1]
    return f"step {first}" if first == last else f"steps {first} {between} {last}"


def _lowest(loss: Curve) -> list[dict[str, Any]]:
    """If it has risen since, as when a model overfits."""
    value, step = min(zip(loss.values, loss.steps, strict=True))
    return [{"value": value, "step": step, "why": "the lowest"}] if value < loss.values[-1] else []


def _in_common(run: RunCurves, metric: str, runs: Sequence[RunCurves]) -> list[dict[str, Any]]:
    """A run that went further than the others also gives its figure at the last step that they share."""
    own = run.curves[metric].by_step()
    shared = set(own).intersection(*(other.curves.get(metric, Curve()).steps for other in runs))
    if not shared or max(shared) == max(own):
        return []
    return [{"value": own[max(shared)], "step": max(shared), "why": "the last in all runs"}]
