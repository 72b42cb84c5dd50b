"""What the page shows of `trainer.evaluate`: each step's figures, their curves, and the paired comparisons."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trainer.report.metrics.catalog import Chart
from trainer.report.metrics.charts import charts_of
from trainer.report.metrics.curves import Curve, RunCurves
from trainer.report.metrics.lines import lines_of
from trainer.tracking.evaluations import Comparison, Evaluation

_MAX_EVALUATIONS = 6
_MAX_COMPARISONS = 6  # Per evaluation.
_MAX_ROWS = 300  # Per table.
_CHART = Chart("evaluations", "{}", r"(?P<subject>.*)/(?P<line>[^/]*)")


def evaluation_data(evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    """As evaluations.js reads it, with the latest first."""
    latest = evaluations[::-1][:_MAX_EVALUATIONS]
    return _first([_shown(evaluation) for evaluation in latest], len(evaluations))


def _first(shown: Sequence[Any], total: int) -> dict[str, Any]:
    return {"shown": shown, "left_out": total - len(shown)}


def _shown(evaluation: Evaluation) -> dict[str, Any]:
    rows = _rows(evaluation)
    comparisons = evaluation.comparisons[::-1]
    return {
        "number": evaluation.number,
        "target": evaluation.target,
        "created": evaluation.created,
        "data": evaluation.data,
        "description": evaluation.description,
        "charts": _charts(evaluation),
        "rows": _first(rows[:_MAX_ROWS], len(rows)),
        "comparisons": _first([_comparison(each) for each in comparisons[:_MAX_COMPARISONS]], len(comparisons)),
    }


def _rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    """One for each source, variable and step, with its statistics."""
    rows: dict[tuple[str, str, int], dict[str, Any]] = {}
    for step in evaluation.steps:
        for figure in step.figures:
            names = {"source": figure.source, "variable": figure.variable, "step": step.step}
            empty = names | {"prompts": figure.prompts, "statistics": {}}
            row = rows.setdefault((figure.source, figure.variable, step.step), empty)
            row["statistics"][figure.statistic] = {"value": figure.value, "low": figure.low, "high": figure.high}
    return [rows[key] for key in sorted(rows)]


def _charts(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Of each kind of statistic, the one with the most samples."""
    if len(evaluation.steps) < 2:
        return []
    curves: dict[str, Curve] = {}
    for step in evaluation.steps:
        most = max((_samples_of(figure.statistic) for figure in step.figures), default=0)
        for figure in step.figures:
            if _samples_of(figure.statistic) == most:
                curve = curves.setdefault(f"{figure.source}/{figure.variable}/{figure.statistic}", Curve())
                curve.add(step.step, figure.value)
                curve.add_interval(step.step, figure.low, figure.high)
    runs = [RunCurves("", curves)]
    return charts_of(_CHART, lines_of(_CHART, runs), runs)


def _samples_of(statistic: str) -> int:
    return int(statistic.rpartition("@")[2])


def _comparison(comparison: Comparison) -> dict[str, Any]:
    data = asdict(comparison)
    return data | {"differences": _first(data["differences"][:_MAX_ROWS], len(data["differences"]))}
