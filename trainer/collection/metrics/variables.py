"""The variables of validation: each session's reward and extras, by data source and prompt."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from reward.score import Score

Variables = dict[str, Any]


class Answer(NamedTuple):
    """What the statistics need of a session, which a dump has too."""

    source: str
    uid: str  # Of its group.
    key: str  # Of its prompt. Copies of a row share it.
    score: Score


class Samples(NamedTuple):
    """One group."""

    key: str
    variables: list[Variables]


def samples_by_source(answers: Iterable[Answer]) -> dict[str, list[Samples]]:
    by_source = defaultdict(list)
    for answer in answers:
        by_source[answer.source].append(answer)
    return {source: _grouped(own) for source, own in by_source.items()}


def core_variable(groups: Sequence[Samples]) -> str:
    for group in groups:
        if any(is_number(sample.get("acc")) for sample in group.variables):
            return "acc"
    return "reward"


def numeric_names(sample: Variables) -> list[str]:
    return [name for name, value in sample.items() if is_number(value)]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _grouped(answers: Sequence[Answer]) -> list[Samples]:
    groups: dict[str, Samples] = {}
    for answer, variables in zip(answers, _variables([answer.score for answer in answers]), strict=True):
        groups.setdefault(answer.uid, Samples(answer.key, [])).variables.append(variables)
    return list(groups.values())


def _variables(scores: Sequence[Score]) -> list[Variables]:
    """What a failure left open counts as 0, or as the lowest value seen if that is less. So it never helps a score."""
    samples = [_variables_of(score) for score in scores]
    floors = _floors(samples)
    filled = []
    for score, sample in zip(scores, samples, strict=True):
        if score.error or (score.dropped and score.applies):
            # The number from reward.on_error is among the values, so a failure's reward is never above it either.
            known = {name: value for name, value in sample.items() if name != "reward"}
            filled.append(floors | known)
        else:
            filled.append(sample)
    return filled


def _variables_of(score: Score) -> Variables:
    variables: Variables = {}
    for key, value in score.extras.items():
        name = "extra_reward" if key == "reward" else key
        variables[name] = value
    if not score.dropped:
        variables["reward"] = score.value
    return variables


def _floors(samples: Sequence[Variables]) -> Variables:
    floors: Variables = {}
    for sample in samples:
        for name in numeric_names(sample):
            floors[name] = min(floors.get(name, 0), sample[name])
    if any(sample.get("pred") is not None for sample in samples):
        floors["pred"] = "[FAILED]"
    return floors
