"""`evaluation.json`: the figures and comparisons that `python -m trainer.evaluate` leaves beside its dumps."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from trainer.durable import write_atomically

logger = logging.getLogger("lockstep")

FORMAT_VERSION = 1
EVALUATIONS = "evaluations"  # In a run's folder. It holds a numbered folder for each.
SUMMARY = "evaluation.json"


@dataclass(frozen=True)
class Figure:
    source: str
    variable: str
    statistic: str
    prompts: int
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference(Figure):
    """Its value is `after` less `before`, which are both over the shared prompts alone."""

    before: float
    after: float


@dataclass(frozen=True)
class EvaluatedStep:
    step: int  # 0 is the base model.
    dump: str  # From the evaluation's folder.
    figures: Sequence[Figure]


@dataclass(frozen=True)
class Change:
    """A prompt whose mean score differs. Its texts are cut."""

    source: str
    key: str
    row: str
    prompt: str
    truth: str
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    before: str
    after: str
    notes: Sequence[str]
    differences: Sequence[Difference]
    better_count: int
    worse_count: int
    better: Sequence[Change]  # The largest.
    worse: Sequence[Change]
    changes_file: str  # It has all of them. From the evaluation's folder.


@dataclass(frozen=True)
class Evaluation:
    number: int
    target: str
    created: str
    data: Sequence[str]
    description: str
    steps: Sequence[EvaluatedStep]
    comparisons: Sequence[Comparison]

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_atomically(folder / SUMMARY, [json.dumps(stored, indent=2, ensure_ascii=False), "\n"])

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        path = folder / SUMMARY
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format_version") > FORMAT_VERSION:
                raise LockstepError(f"{path} was written by a later version of Lockstep. Upgrade it.")
            stored["steps"] = [_step_from(each) for each in stored["steps"]]
            stored["comparisons"] = [_comparison_from(each) for each in stored["comparisons"]]
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise LockstepError(f"Cannot read {path}. {summarize(error)}") from None


def read_evaluations(folder: Path) -> list[Evaluation]:
    """Those of a run, oldest first, or the one whose own folder it is. One that cannot be read is left out."""
    return sorted(_by_folder(folder).values(), key=lambda evaluation: evaluation.number)


def evaluations_after(run_folder: Path, step: int) -> list[Path]:
    """The folders of those that have a later step."""
    by_folder = _by_folder(run_folder)
    return [folder for folder, own in by_folder.items() if any(each.step > step for each in own.steps)]


def _by_folder(folder: Path) -> dict[Path, Evaluation]:
    evaluations = {}
    for path in [*folder.glob(SUMMARY), *folder.glob(f"{EVALUATIONS}/*/{SUMMARY}")]:
        try:
            evaluations[path.parent] = Evaluation.read(path.parent)
        except LockstepError as error:
            logger.warning("%s", error)
    return evaluations


def _step_from(stored: Mapping[str, Any]) -> EvaluatedStep:
    return EvaluatedStep(stored["step"], stored["dump"], [Figure(**each) for each in stored["figures"]])


def _comparison_from(stored: Mapping[str, Any]) -> Comparison:
    fields = dict(stored)
    fields["differences"] = [Difference(**each) for each in stored["differences"]]
    fields["better"] = [Change(**each) for each in stored["better"]]
    fields["worse"] = [Change(**each) for each in stored["worse"]]
    return Comparison(**fields)
