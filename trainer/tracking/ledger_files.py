"""Keeps the ledger in the run's folder, also between checkpoints: as a table, and in short for the report."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from configs.errors import LockstepError, summarize
from configs.schema import TrainerConfig
from configs.secrets import masker
from rollout.content import described
from rollout.json_values import to_json_value
from rollout.prompts import Row
from trainer.collection.ledger.entries import Ledger
from trainer.collection.ledger.solved import Solved, solved_of, thresholds_of
from trainer.collection.ledger.table import TABLE, write_table
from trainer.durable import write_atomically
from trainer.step_log import StepLog
from workers.tokens.arrays import Bools

logger = logging.getLogger("lockstep")

SUMMARY = "ledger.json"
FORMAT_VERSION = 1

_SHARE_OF_TIME = 0.005  # Of the run's, which writing may take.
_MAX_SOURCES = 100
_EXAMPLES = 20
_PROMPT_CHARACTERS = 500
_TRUTH_CHARACTERS = 200


class LedgerFiles:
    """A tracker. The report reads the summary, so this one must come first."""

    def __init__(self, ledger: Ledger, config: TrainerConfig, last_step: int) -> None:
        self._ledger = ledger
        self._config = config
        self._last_step = last_step
        self._logged_step = ledger.step
        self._written_step = ledger.step
        self._has_warned = False
        self._write()  # An earlier run may have left those of a later step.
        self._due = 0.0

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        self._logged_step = log.step
        is_due = time.monotonic() >= self._due or log.step == self._last_step
        if is_due and self._written_step != self._ledger.step:
            self._write()

    def close(self, failed: bool) -> None:
        if failed:
            self._ledger.rewind(self._logged_step)
        if self._written_step != self._ledger.step:
            self._write()

    def _write(self) -> None:
        folder = self._config.run_folder
        started = time.monotonic()
        try:
            write_table(self._ledger, folder / TABLE, self._config.solved_above)
            write_atomically(folder / SUMMARY, [json.dumps(summary_of(self._ledger, self._config.solved_above)), "\n"])
        except LockstepError as error:  # A checkpoint has its own table.
            if not self._has_warned:
                logger.warning("The ledger's files are not up to date. Training goes on. %s", error)
            self._has_warned = True
        self._written_step = self._ledger.step
        self._due = started + (time.monotonic() - started) / _SHARE_OF_TIME


def read_summary(folder: Path) -> dict[str, Any] | None:
    """None if the run has no ledger."""
    path = folder / SUMMARY
    if not path.exists():
        return None
    try:
        summary: dict[str, Any] = json.loads(path.read_bytes())
        is_known = summary["format_version"] <= FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LockstepError(f"Cannot read {path}. Remove it. {summarize(error)}") from None
    if not is_known:
        raise LockstepError(f"{path} was written by a later version of Lockstep. Upgrade it.")
    return summary


def summary_of(ledger: Ledger, solved_above: float | None) -> dict[str, Any]:
    thresholds = thresholds_of(ledger, solved_above)
    solved = solved_of(ledger, thresholds)
    sizes = np.bincount(ledger.sources, minlength=len(thresholds))
    largest = np.argsort(-sizes, kind="stable")[:_MAX_SOURCES].tolist()
    sources = []
    for number in largest:
        described = {"name": _as_text(ledger.source_names[number]), "solved_above": float(thresholds[number])}
        sources.append(described | _of_rows(ledger, solved, ledger.sources == number))
    return {
        "format_version": FORMAT_VERSION,
        "step": ledger.step,
        "sources": sources,
        "sources_left_out": len(sizes) - len(largest),
    }


def _of_rows(ledger: Ledger, solved: NDArray[np.uint8], is_included: Bools) -> dict[str, Any]:
    own = solved[is_included]
    counts = {kind.label: int(np.count_nonzero(own == kind.value)) for kind in Solved if kind != Solved.UNDRAWN}
    examples = {}
    for kind in (Solved.ALWAYS, Solved.NEVER, Solved.NEWLY):
        places = np.flatnonzero(is_included & (solved == kind.value))
        examples[kind.label] = [_example(ledger, place) for place in _most_drawn(ledger, places)]
    return {"rows": len(own), "drawn": sum(counts.values()), "counts": counts, "examples": examples}


def _most_drawn(ledger: Ledger, places: NDArray[np.intp]) -> list[int]:
    draws = ledger.entries["draws"][places]
    chosen = []
    for _ in range(min(_EXAMPLES, len(places))):  # Sorting a million would take far more time and memory.
        at = draws.argmax()
        chosen.append(int(places[at]))
        draws[at] = 0
    return chosen


def _example(ledger: Ledger, place: int) -> dict[str, Any]:
    row = ledger.rows[place]
    entry = ledger.entries[place]
    example: dict[str, Any] = {
        "row": _as_text(row.origin),
        "key": f"{int(entry['key']):016x}",
        "prompt": _as_text(_last_request(row))[:_PROMPT_CHARACTERS],
        "ground_truth": "" if row.ground_truth is None else _as_text(row.ground_truth)[:_TRUTH_CHARACTERS],
    }
    for name in ("draws", "first_score", "last_score", "mean_score", "last_step"):
        example[name] = entry[name].item()
    return example


def _last_request(row: Row) -> Any:
    requests = [message for message in row.messages if message.get("role") == "user"] or row.messages
    return described(requests[-1].get("content")) if requests else ""


def _as_text(value: Any) -> str:
    mask = masker()
    plain = mask.throughout(to_json_value(value), mask.in_record)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
