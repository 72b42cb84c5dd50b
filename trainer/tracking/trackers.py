"""Where metrics go. wandb and TensorBoard are imported only when they are used."""

import contextlib
import json
import logging
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from configs.errors import LockstepError, summarize
from configs.schema import TrainerConfig
from trainer.step_log import StepLog
from trainer.tracking.console import ConsoleTracker
from trainer.tracking.dumps import SAMPLE_COLUMNS
from trainer.tracking.owners import tensorboard_folder
from trainer.tracking.wandb_tracker import WandbTracker

logger = logging.getLogger("lockstep")


class Tracker(Protocol):
    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        """`samples` are some lines of the step's validation dump."""

    def close(self, failed: bool) -> None: ...


class TensorBoardTracker:
    def __init__(self, config: TrainerConfig, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        try:
            # It then hides what an earlier run logged after the checkpoint.
            abandoned = first_step + 1 if first_step and not config.val_only else None
            self._writer = SummaryWriter(str(tensorboard_folder(config)), purge_step=abandoned)
        except OSError as error:
            raise LockstepError(f"TensorBoard cannot write there. Set TENSORBOARD_DIR. {summarize(error)}") from None

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        for name, value in log.metrics.items():
            self._writer.add_scalar(name, value, log.step)
        if samples:
            shown = [{name: line[name] for name in SAMPLE_COLUMNS} for line in samples]
            # TensorBoard renders Markdown. Indented, the model's text stays text.
            self._writer.add_text("val/generations", textwrap.indent(json.dumps(shown, indent=1), "    "), log.step)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Dispensable:
    """A closed pipe, or another disk that is full, must not cost the run."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name = name
        self._tracker = tracker
        self._has_failed = False

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        try:
            if not self._has_failed:
                self._tracker.log(log, samples)
        except OSError as error:
            self._has_failed = True
            logger.warning("%s cannot be written. Training goes on without it. %s", self._name, summarize(error))

    def close(self, failed: bool) -> None:
        with contextlib.suppress(OSError):
            self._tracker.close(failed)


def chosen_trackers(
    config: TrainerConfig, settings: dict[str, Any], first_step: int, last_step: int, run_id: str
) -> Iterator[Tracker]:
    """Those of `trainer.logger`. Each is opened when it is asked for."""
    if "wandb" in config.logger:
        yield WandbTracker(config, settings, run_id)
    if "tensorboard" in config.logger:
        yield _Dispensable("TensorBoard's log", TensorBoardTracker(config, first_step))
    if "console" in config.logger:
        yield _Dispensable("The console", ConsoleTracker(first_step, last_step))
