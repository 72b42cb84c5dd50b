"""The few figures at the top of the page, each with the steps that it is from."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Any

from trainer.report.metrics.curves import Curve, RunCurves

_MAX_SOURCES = 6
_VALIDATION = re.compile(r"val-core/(.*/mean@\d+)", re.DOTALL)
_CHANGES = {"critic/score/mean": "Training reward", "response_length/mean": "Response length"}
# With the factor and the unit in which each is written.
_MEDIANS = {"timing_s/step": ("Median step", 1, " s"), "perf/shared_token_ratio": ("Tokens saved by sharing", 100, "%")}


def headlines_of(run: RunCurves, runs: Sequence[RunCurves]) -> list[dict[str, Any]]:
    """A comparison has only the validations, or else the training reward."""
    validations = list(filter(None, map(_VALIDATION.fullmatch, run.curves)))[:_MAX_SOURCES]
    titles = {match.string: f"Validation, {match[1]}" for match in validations} | _CHANGES
    headlines = []
    for metric, title in titles.items():
        if metric in run.curves:
            headlines.append(_change(title, run.curves[metric]) | _in_common(run, metric, runs))
    if len(runs) > 1:
        return headlines[: len(validations) or 1]
    for metric, (title, factor, unit) in _MEDIANS.items():
        if metric in run.curves:
            curve = run.curves[metric]
            figures = [factor * median(curve.values)]
            headlines.append({"title": title, "figures": figures, "unit": unit, "steps": _span(curve, "to")})
    return headlines + _without_gradient(run)


def _without_gradient(run: RunCurves) -> list[dict[str, Any]]:
    """Of all the run's tokens. A mean of the steps' shares would weigh short steps too much."""
    generated = run.curves.get("training/generated_tokens", Curve())
    useful = run.curves.get("training/tokens_with_gradient", Curve())
    if not sum(generated.values):
        return []
    figures = [100 * (1 - sum(useful.values) / sum(generated.values))]
    return [{"title": "Tokens that gave no gradient", "figures": figures, "unit": "%", "steps": _span(generated, "to")}]


def _change(title: str, curve: Curve) -> dict[str, Any]:
    figures = curve.values if len(curve.values) == 1 else [curve.values[0], curve.values[-1]]
    return {"title": title, "figures": figures, "unit": "", "steps": _span(curve, "→")}


def _span(curve: Curve, between: str) -> str:
    first, last = curve.steps[0], curve.steps[-1]
    return f"step {first}" if first == last else f"steps {first} {between} {last}"


def _in_common(run: RunCurves, metric: str, runs: Sequence[RunCurves]) -> dict[str, Any]:
    """A run that went further than the others also gives its figure at the last step that they share."""
    own = run.curves[metric].by_step()
    shared = set(own).intersection(*(other.curves.get(metric, Curve()).steps for other in runs))
    if not shared or max(shared) == max(own):
        return {}
    return {"in_common": {"step": max(shared), "value": own[max(shared)]}}
