"""What a dump says of each prompt. Every figure comes from a dump, whether it is new, old or scored again."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from configs.errors import LockstepError, summarize
from configs.user_text import as_text
from reward.score import Score
from rollout.content import described
from rollout.prompts import canonical
from rollout.trajectory import parse_output_key
from trainer.collection.metrics.estimates import Series, series_of
from trainer.collection.metrics.variables import Answer, samples_by_source
from trainer.tracking.dumps import FORMAT_VERSION, Line
from trainer.tracking.evaluations import Figure

logger = logging.getLogger("lockstep")

_SHOWN_CHARACTERS = 300


class Question(NamedTuple):
    """Its texts are cut."""

    row: str
    prompt: str
    truth: str


@dataclass(frozen=True)
class Result:
    dump: Path
    series: dict[str, list[Series]]  # By data source.
    questions: dict[tuple[str, str], Question]  # By data source and key.

    @classmethod
    def read(cls, dump: Path, further_sizes: Sequence[int] = ()) -> "Result":
        answers = []
        questions: dict[tuple[str, str], Question] = {}
        for answer, question in _final_outputs(dump):
            answers.append(answer)
            questions.setdefault((answer.source, answer.key), question)
        series = {source: series_of(groups, further_sizes) for source, groups in samples_by_source(answers).items()}
        if not any(series.values()):
            raise LockstepError(f"No sample in {dump} has a score. Its fields error and reward_error may say why.")
        _warn_of_missing_scores(dump, [answer.score for answer in answers])
        return cls(dump, series, questions)

    @property
    def figures(self) -> list[Figure]:
        figures = []
        for source, own in self.series.items():
            for series in own:
                value, low, high, prompts = series.estimate()
                figures.append(Figure(source, series.variable, series.statistic, prompts, value, low, high))
        return figures


def step_of(dump: Path) -> int:
    """The file's name need not say it."""
    for number, line in _lines(dump):
        if not isinstance(line.get("step"), int):
            raise LockstepError(f"{dump} is no dump: line {number} has no step. A data file goes in --data.")
        return int(line["step"])
    raise LockstepError(f"{dump} has no samples.")


def _lines(dump: Path) -> Iterator[tuple[int, Line]]:
    number = 1
    try:
        with dump.open("rb") as file, as_text(file) as lines:
            for number, text in enumerate(lines, 1):
                if text.strip():
                    yield number, {**json.loads(text)}
    except (OSError, ValueError, TypeError) as error:
        raise LockstepError(f"{dump}, line {number}: it cannot be read as a dump. {summarize(error)}") from None


def _final_outputs(dump: Path) -> Iterator[tuple[Answer, Question]]:
    seen = set()
    for number, line in _lines(dump):
        try:
            if line["format_version"] > FORMAT_VERSION:
                raise LockstepError(f"{dump} was written by a later version of Lockstep. Upgrade it.")
            if line["uid"] in seen:
                raise LockstepError(f"{dump}, line {number}: the uid {line['uid']} comes twice. Give one step's dump.")
            seen.add(line["uid"])
            if line["is_final"]:
                yield _answer(line), _question(line, f"{dump}, line {number}")
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise LockstepError(f"{dump}, line {number}: it is no line of a dump. {summarize(error)}") from None


def _answer(line: Line) -> Answer:
    session, _ = parse_output_key(line["uid"])
    # Format 1 has no keys, so its prompts are known only by their rendered text.
    key = line.get("row_key") or hashlib.blake2b(canonical([line["input"], line["gts"]]), digest_size=8).hexdigest()
    score = Score(
        value=float(line["score"] or 0),
        extras={name: line[name] for name in ("acc", "pred") if line.get(name) is not None},
        error=line["reward_error"],
        dropped=line["score"] is None,
        applies=line.get("reward_applies", True),
    )
    return Answer(line["data_source"], session.uid, key, score)


def _question(line: Line, place: str) -> Question:
    asked = [described(message["content"]) for message in line.get("prompt") or [] if message["role"] == "user"]
    return Question(line.get("row", place), _cut(asked[-1] if asked else line["input"]), _cut(line["gts"]))


def _cut(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."


def _warn_of_missing_scores(dump: Path, scores: Sequence[Score]) -> None:
    failed = sum(1 for score in scores if score.error or (score.dropped and score.applies))
    if failed:
        logger.warning(f"{dump}: {failed} of {len(scores)} samples failed or were discarded, and count as wrong.")
    unscored = sum(1 for score in scores if not score.applies)
    if unscored:
        logger.warning(f"{dump}: no reward applies to {unscored} of {len(scores)} samples, which are left out.")
