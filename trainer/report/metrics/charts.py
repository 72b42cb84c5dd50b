"""Turns the catalog and the runs' curves into charts as plots.js draws them. No two lines of a chart look alike."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trainer.report.metrics.catalog import CHARTS, EXTRAS, Chart
from trainer.report.metrics.curves import Curve, RunCurves, curve_data
from trainer.report.metrics.lines import Line, lines_of, lines_of_extras

ChartData = dict[str, Any]
_MAX_CHARTS = 16  # For one entry of the catalog. Sources, tools and extras can be any number.
_LABELS_BY_COLOUR = 8
_LABELS_BY_STROKE = 3  # In a comparison, where the colour tells the run.
_STEP_TIME = "timing_s/step"


def chart_data(runs: Sequence[RunCurves]) -> list[ChartData]:
    charts = []
    for chart in CHARTS:
        charts += charts_of(chart, lines_of(chart, runs), runs)
    return charts + charts_of(EXTRAS, lines_of_extras(runs), runs)


def charts_of(chart: Chart, lines: Iterable[Line], runs: Sequence[RunCurves]) -> list[ChartData]:
    by_subject = defaultdict(list)
    for line in sorted(lines, key=lambda line: line.label != chart.main):
        by_subject[line.subject].append(line)
    if chart.stacks:
        return list(_stacks(chart, by_subject[""], runs))
    portions: list[list[Line]] = []
    for own in by_subject.values():
        if len(_labels(own)) >= chart.min_lines:
            portions += _portions(own, _LABELS_BY_COLOUR if len(runs) == 1 else _LABELS_BY_STROKE)
    charts = [_overlay(chart, portion, runs) for portion in portions[:_MAX_CHARTS]]
    if len(portions) > _MAX_CHARTS:
        charts[-1]["note"] = f"{len(portions) - _MAX_CHARTS:,} more like it are left out. The search draws them."
    return charts


def _labels(lines: Iterable[Line]) -> list[str]:
    return list(dict.fromkeys(line.label for line in lines))


def _portions(lines: Sequence[Line], size: int) -> Iterator[list[Line]]:
    """Each has at most that many labels."""
    labels = _labels(lines)
    for start in range(0, len(labels), size):
        yield [line for line in lines if line.label in labels[start : start + size]]


def _overlay(chart: Chart, lines: Sequence[Line], runs: Sequence[RunCurves]) -> ChartData:
    labels = _labels(lines)
    drawn = []
    for line in lines:
        run = runs[line.run]
        data = _line_data(chart, line, labels) | {"curve": curve_data(run.curves[line.metric], line.metric)}
        if len(runs) > 1:
            data |= {"colour": line.run, "stroke": labels.index(line.label)}
            data |= {"label": f"{run.name}: {data['label']}", "legend": f"{run.name}: {data['legend']}"}
        drawn.append(data)
    return _frame(chart, chart.title.format(lines[0].subject)) | {"lines": drawn}


def _stacks(chart: Chart, lines: Sequence[Line], runs: Sequence[RunCurves]) -> Iterator[ChartData]:
    """Stacks cannot share a chart, so each run gets its own, all on one scale."""
    labels = _labels(lines)
    timed = {place: run for place, run in enumerate(runs) if _STEP_TIME in run.curves}
    longest = max((max(run.curves[_STEP_TIME].values) for run in timed.values()), default=0)
    for place, run in timed.items():
        drawn = []
        for line in lines:
            if line.run == place:
                curve = curve_data(_at_every_training_step(run, line.metric), line.metric)
                drawn.append(_line_data(chart, line, labels) | {"curve": curve})
        if drawn and len(runs) == 1:
            yield _frame(chart, chart.title) | {"lines": drawn}
        elif drawn:
            yield _frame(chart, f"{run.name}: {chart.title}") | {"lines": drawn, "top": 1 if chart.share else longest}


def _at_every_training_step(run: RunCurves, metric: str) -> Curve:
    """A phase that a step lacks took no time in it."""
    steps = run.curves[_STEP_TIME].steps
    logged = run.curves[metric].by_step()
    return Curve(steps, [logged.get(step, 0.0) for step in steps])


def _line_data(chart: Chart, line: Line, labels: Sequence[str]) -> dict[str, Any]:
    is_renamed = line.label in chart.labels.values()
    return {
        "label": line.label,
        "legend": f"{line.label}, {line.metric}" if is_renamed else line.metric,
        "colour": labels.index(line.label),
        "stroke": 0,
        "is_minor": chart.main not in (None, line.label),
    }


def _frame(chart: Chart, title: str) -> ChartData:
    return {
        "section": chart.section,
        "title": title,
        "note": chart.note,
        "floor": chart.floor,
        "share": chart.share,
        "stacks": chart.stacks,
        "bars": chart.bars,
    }
