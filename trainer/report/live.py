"""Keeps a run's report up to date, and prints its warnings as they arise."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from configs.errors import summarize
from trainer.report.build import REPORT_NAME, write_report
from trainer.report.metrics.symptoms import LONGEST_WINDOW, is_training, symptoms_of
from trainer.report.samples import SampleReader
from trainer.step_log import StepLog
from trainer.tracking.metrics_file import read_steps

logger = logging.getLogger("lockstep")

_SHARE_OF_TIME = 0.005  # Of the run's, which writing the page may take.
_LONGEST_PAUSE = 300.0


class LiveReport:
    """It reads `metrics.jsonl`, so that tracker must come first."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._folder = folder
        self._reader = SampleReader()
        self._unseen = symptoms_of(settings)
        self._steps = [line["data"] for line in read_steps(folder) if is_training(line["data"])]
        self._due = 0.0
        self._has_warned = False

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        if is_training(log.metrics):
            self._steps.append(log.metrics)
            del self._steps[LONGEST_WINDOW:-LONGEST_WINDOW]  # A symptom reads only the first steps and the latest.
            self._warn_of_new_symptoms(log.step)
        if time.monotonic() >= self._due:
            self._write()

    def close(self, failed: bool) -> None:
        """Also if no step is new: the ledger's summary may be."""
        self._write()

    def _warn_of_new_symptoms(self, step: int) -> None:
        for symptom in list(self._unseen):
            if evidence := symptom.at(self._steps, len(self._steps)):
                self._unseen.remove(symptom)
                logger.warning("Step %d: %s. %s %s", step, symptom.title, evidence.text, symptom.advice)
                self._due = 0.0  # The page shows it at once.

    def _write(self) -> None:
        started = time.monotonic()
        try:
            write_report([self._folder], self._folder / REPORT_NAME, self._reader, reads_dumps=False)
        except Exception as error:  # No fault of the report is worth a run.
            if not self._has_warned:
                logger.warning("The report is not up to date. Training goes on. %s", summarize(error))
            self._has_warned = True
        seconds = time.monotonic() - started
        self._due = started + min(seconds / _SHARE_OF_TIME, _LONGEST_PAUSE)
