"""What a run records of each step: its dumps, the samples for its report, and its metrics."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from configs.schema import TrainerConfig
from trainer.collection.scored import ScoredSession
from trainer.report.excerpt import keep_excerpt
from trainer.report.live import LiveReport
from trainer.report.picking import Split, excerpt_folder
from trainer.step_log import StepLog
from trainer.tracking.dumps import PICTURES, Dumper, pictures_of
from trainer.tracking.metrics_file import MetricsFile
from trainer.tracking.speed_metrics import speed_metrics
from trainer.tracking.trackers import Tracker, chosen_trackers


class Recorder:
    def __init__(self, config: TrainerConfig, tokenizer: Any, trackers: Sequence[Tracker], devices: int) -> None:
        self._config = config
        self._dumper = Dumper(tokenizer, config.dump_token_ids)
        self._trackers = trackers
        self._devices = devices
        self._shown: list[dict[str, Any]] = []  # Of the step's validation.

    def dump(self, split: Split, sessions: Sequence[ScoredSession], log: StepLog) -> None:
        """Before the step's checkpoint and its metrics, so that whoever sees either can rely on the dump."""
        folder = self._config.dump_folders.get(split)
        dumper = dataclasses.replace(self._dumper, advantages=log.advantages)
        log.advantages = {}  # They can be large, and the log outlives the step.
        with log.timed("dump"):
            if folder:
                dumper.write(folder, log.step, sessions)
            if self._config.supervised:  # Nothing was sampled, so there is nothing to browse or to follow.
                return
            brief = dataclasses.replace(dumper, is_excerpt=True)
            keep_excerpt(brief, excerpt_folder(self._config.run_folder, split), log.step, sessions)
        if split == "validation":
            self._shown = self._lines_to_show(log.step, sessions)

    def add_speed(self, sessions: Sequence[ScoredSession], log: StepLog) -> None:
        log.add(speed_metrics(log, sessions, self._devices))

    @contextlib.contextmanager
    def logging_afterwards(self, log: StepLog) -> Iterator[None]:
        """Also if the block fails: a resume starts after this step, so its record must not depend on validation."""
        self._shown = []
        try:
            yield
        finally:
            if log.metrics:
                for tracker in self._trackers:
                    tracker.log(log, self._shown)

    def _lines_to_show(self, step: int, sessions: Sequence[ScoredSession]) -> list[dict[str, Any]]:
        """The same samples every time, so that they can be followed through the run."""
        order = np.random.default_rng(self._config.seed).permutation(len(sessions))
        shown = [sessions[index] for index in order[: self._config.log_val_generations]]
        lines = [line for line in self._dumper.lines(step, shown) if line["is_final"]]
        by_name = {picture.name: picture for picture in pictures_of(shown)}
        for line in lines:
            line[PICTURES] = [by_name[name] for name in (*line["prompt_images"], *line["response_images"])]
        return lines


@contextlib.contextmanager
def open_trackers(
    config: TrainerConfig, settings: Mapping[str, Any], first_step: int, last_step: int, run_id: str
) -> Iterator[list[Tracker]]:
    """Each is closed however the block ends. `first_step` is the last one that an earlier run completed, or 0."""
    trackers: list[Tracker] = []
    with contextlib.ExitStack() as stack:

        def add(tracker: Tracker) -> None:
            trackers.append(tracker)
            stack.push(lambda error_type, *_: tracker.close(failed=error_type is not None))

        add(MetricsFile(config.run_folder, dict(settings), first_step, config.val_only, config.dump_folders))
        add(LiveReport(config.run_folder, settings))
        for tracker in chosen_trackers(config, dict(settings), first_step, last_step, run_id):
            add(tracker)
        yield trackers
