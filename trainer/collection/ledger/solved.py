"""Which prompts are always, never and newly solved. It is judged when it is read, so the threshold may change."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from trainer.collection.ledger.entries import Ledger
from trainer.step_log import Metrics


class Solved(IntEnum):
    """A later one takes precedence."""

    SOMETIMES = 0
    NEWLY = 1  # No session of its first group was solved, and one of its latest is.
    ALWAYS = 2
    NEVER = 3
    UNSCORED = 4
    UNDRAWN = 5

    @property
    def label(self) -> str:
        return self.name.lower()


def thresholds_of(ledger: Ledger, solved_above: float | None) -> NDArray[np.float32]:
    """By data source: a session with a higher mark is solved. By default it is the middle of the marks so far.

    That range is taken to include 0 and 1, so that it also holds while every answer has been wrong, or right.
    """
    count = len(ledger.source_names)
    if solved_above is not None:
        return np.full(count, solved_above, np.float32)
    lowest = np.zeros(count, np.float32)
    highest = np.ones(count, np.float32)
    np.minimum.at(lowest, ledger.sources, ledger.entries["lowest_mark"])
    np.maximum.at(highest, ledger.sources, ledger.entries["highest_mark"])
    return (lowest + highest) / np.float32(2)


def solved_of(ledger: Ledger, thresholds: NDArray[np.float32]) -> NDArray[np.uint8]:
    """A `Solved` for each place."""
    entries = ledger.entries
    threshold = thresholds[ledger.sources]
    solved = np.full(len(entries), Solved.SOMETIMES, np.uint8)
    solved[(entries["first_mark"] <= threshold) & (entries["last_mark"] > threshold)] = Solved.NEWLY
    solved[entries["lowest_mark"] > threshold] = Solved.ALWAYS
    solved[entries["highest_mark"] <= threshold] = Solved.NEVER
    solved[entries["scored_draws"] == 0] = Solved.UNSCORED
    solved[entries["draws"] == 0] = Solved.UNDRAWN
    return solved


def ledger_metrics(ledger: Ledger, solved_above: float | None) -> Metrics:
    solved = solved_of(ledger, thresholds_of(ledger, solved_above))
    metrics: Metrics = {"ledger/drawn": int(np.count_nonzero(solved != Solved.UNDRAWN.value))}
    for kind in (Solved.ALWAYS, Solved.NEVER, Solved.NEWLY, Solved.SOMETIMES):
        metrics[f"ledger/{kind.label}_solved"] = int(np.count_nonzero(solved == kind.value))
    return metrics
