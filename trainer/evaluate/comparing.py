"""The paired comparison of two results, over the prompts that both have."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from configs.errors import LockstepError, first_few
from trainer.collection.metrics.estimates import Series, paired_difference
from trainer.durable import write_atomically
from trainer.evaluate.results import Result
from trainer.evaluate.settings import differences
from trainer.tracking.evaluations import FORMAT_VERSION, Change, Comparison, Difference

_LISTED = 50  # Each way, in evaluation.json and the report.
_SETTINGS_NAMED = 6
_ROUNDING = 1e-12


class NothingInCommon(LockstepError):
    def __init__(self, before: str, after: str, sources_before: Iterable[str], sources_after: Iterable[str]) -> None:
        super().__init__(
            f"{before} and {after} have no scored prompt in common, so they cannot be compared. Their data sources "
            f"are {', '.join(sources_before)} and {', '.join(sources_after)}. Give both the same rows with --data, "
            "and the same data.ground_truth_key and columns in the prompt."
        )


@dataclass(frozen=True)
class Side:
    name: str
    result: Result
    settings: Mapping[str, Any] | None


def compare(before: Side, after: Side, changes_file: Path) -> Comparison:
    """It writes every change to that file, which is in the evaluation's folder."""
    found: list[Difference] = []
    changes: list[Change] = []
    for source in before.result.series:
        pairs = list(_pairs(before.result.series[source], after.result.series.get(source, [])))
        found += [_difference(source, *pair) for pair in pairs]
        if pairs:
            changes += _changes(source, *pairs[0], after.result)
    if not found:
        raise NothingInCommon(before.name, after.name, before.result.series, after.result.series)
    changes.sort(key=lambda change: -abs(change.after - change.before))
    write_atomically(changes_file, map(_as_line, changes))
    better = [change for change in changes if change.after > change.before]
    worse = [change for change in changes if change.after < change.before]
    return Comparison(
        before=before.name,
        after=after.name,
        notes=list(_notes(before, after)),
        differences=found,
        better_count=len(better),
        worse_count=len(worse),
        better=better[:_LISTED],
        worse=worse[:_LISTED],
        changes_file=changes_file.name,
    )


def _pairs(before: Sequence[Series], after: Sequence[Series]) -> Iterator[tuple[Series, Series]]:
    """Means estimate the same thing from any number of samples."""
    for old in before:
        for new in after:
            is_alike = (old.variable, old.kind) == (new.variable, new.kind)
            if is_alike and (old.size == new.size or old.kind == "mean") and _shared(old, new):
                yield old, new


def _shared(before: Series, after: Series) -> list[str]:
    return [key for key in before.by_key if key in after.by_key]


def _difference(source: str, before: Series, after: Series) -> Difference:
    keys = _shared(before, after)
    value, low, high, prompts = paired_difference(before, after, keys)
    means = [fmean(map(series.of_prompt, keys)) for series in (before, after)]
    return Difference(source, after.variable, after.statistic, prompts, value, low, high, *means)


def _changes(source: str, before: Series, after: Series, result: Result) -> Iterator[Change]:
    for key in _shared(before, after):
        old = before.of_prompt(key)
        new = after.of_prompt(key)
        if abs(new - old) > _ROUNDING:
            yield Change(source, key, *result.questions[source, key], old, new)


def _as_line(change: Change) -> str:
    return json.dumps({**dataclasses.asdict(change), "format_version": FORMAT_VERSION}, ensure_ascii=False) + "\n"


def _notes(before: Side, after: Side) -> Iterator[str]:
    for side, other in [(before, after), (after, before)]:
        prompts = side.result.questions.keys()
        alone = prompts - other.result.questions.keys()
        if alone:
            yield f"{len(alone)} of the {len(prompts)} prompts of {side.name} are only there, and are left out."
    changed = differences(before.settings, after.settings) if before.settings and after.settings else []
    if changed:
        yield f"They were played or scored with different settings: {first_few(changed, _SETTINGS_NAMED)}."
