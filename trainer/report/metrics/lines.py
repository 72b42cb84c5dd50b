"""Finds the metrics that a chart draws."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainer.report.metrics.catalog import Chart
from trainer.report.metrics.curves import RunCurves

_TRAINING_EXTRA = re.compile(r"reward_extra/(.*)/mean", re.DOTALL)
# The reverse KL to a teacher is named like an extra, but is no reward's.
_VALIDATION_EXTRA = re.compile(r"val-(?:aux|core(?!/.*/reverse_kl/mean@))/(.*)/mean@(\d+)", re.DOTALL)


class Line(NamedTuple):
    subject: str
    run: int  # Its place among the runs.
    metric: str
    label: str


def lines_of(chart: Chart, runs: Sequence[RunCurves]) -> Iterator[Line]:
    pattern = re.compile(chart.match, re.DOTALL)
    for place, run in enumerate(runs):
        for match in filter(None, map(pattern.fullmatch, run.curves)):
            label = chart.labels.get(match["line"], match["line"])
            if chart.stacks and not any(run.curves[match.string].values):
                continue
            if len(runs) == 1 or chart.main in (None, label):
                yield Line(match.groupdict().get("subject", ""), place, match.string, label)


def lines_of_extras(runs: Sequence[RunCurves]) -> Iterator[Line]:
    """Each reward component or extra is a subject, with a line for training and one for each validation source."""
    extras = set()
    for place, run in enumerate(runs):
        for match in filter(None, map(_TRAINING_EXTRA.fullmatch, run.curves)):
            extras.add(match[1])
            yield Line(match[1], place, match.string, "training")
    for place, run in enumerate(runs):
        for match in filter(None, map(_VALIDATION_EXTRA.fullmatch, run.curves)):
            source, extra = _source_and_extra(match[1], extras)
            if not (extra == "reward" and _repeats_score(run, match.string, f"{source}/score/mean@{match[2]}")):
                yield Line(extra, place, match.string, f"validation, {source}")


def _source_and_extra(path: str, known_extras: set[str]) -> tuple[str, str]:
    """Either may have slashes of its own."""
    parts = path.split("/")
    cuts = (cut for cut in range(1, len(parts)) if "/".join(parts[cut:]) in known_extras)
    cut = next(cuts, len(parts) - 1)
    return "/".join(parts[:cut]), "/".join(parts[cut:])


def _repeats_score(run: RunCurves, metric: str, score: str) -> bool:
    return run.curves[metric] == run.curves.get(f"val-aux/{score}")
