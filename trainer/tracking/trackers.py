"""Where metrics go. wandb and TensorBoard are imported only when they are used."""

import contextlib
import dataclasses
import json
import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from configs.errors import LockstepError, summarize
from configs.schema import Config, TrainerConfig
from trainer.tracking.console import ConsoleTracker
from trainer.tracking.metrics_file import MetricsFile
from trainer.tracking.step_log import StepLog

SAMPLE_COLUMNS = ("step", "uid", "input", "output", "gts", "score")


class Tracker(Protocol):
    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        """`samples` are some lines of the step's validation dump."""

    def close(self, failed: bool) -> None: ...


class WandbTracker:
    def __init__(self, config: TrainerConfig, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._table = wandb.Table
        folder = os.environ.get("WANDB_DIR") or Path(config.default_local_dir).expanduser()
        try:
            self._run = wandb.init(
                project=config.project_name, name=config.experiment_name, config=settings, dir=folder
            )
        except wandb.Error as error:
            raise LockstepError(
                f"trainer.logger: wandb did not start. Run `wandb login`, or set WANDB_MODE=offline. {summarize(error)}"
            ) from None

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        data: dict[str, Any] = dict(log.metrics)
        if samples:
            # A column has one type in wandb, and ground truths need not.
            rows = [[str(line[name]) if name == "gts" else line[name] for name in SAMPLE_COLUMNS] for line in samples]
            data["val/generations"] = self._table(columns=list(SAMPLE_COLUMNS), data=rows)
        self._run.log(data, step=log.step, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoardTracker:
    def __init__(self, config: TrainerConfig) -> None:
        from torch.utils.tensorboard import SummaryWriter

        default = Path("tensorboard_log", config.project_name, config.experiment_name)
        try:
            self._writer = SummaryWriter(os.environ.get("TENSORBOARD_DIR") or str(default))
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


@contextlib.contextmanager
def open_trackers(config: Config, first_step: int, last_step: int) -> Iterator[list[Tracker]]:
    """Each is closed however the block ends. `first_step` is the last one that an earlier run completed, or 0."""
    trainer, settings = config.trainer, _shareable_settings(config)
    trackers: list[Tracker] = []
    with contextlib.ExitStack() as stack:

        def add(tracker: Tracker) -> None:
            trackers.append(tracker)
            stack.push(lambda error_type, *_: tracker.close(failed=error_type is not None))

        add(MetricsFile(Path(trainer.default_local_dir).expanduser(), settings, first_step, trainer.val_only))
        if "wandb" in trainer.logger:
            add(WandbTracker(trainer, settings))
        if "tensorboard" in trainer.logger:
            add(TensorBoardTracker(trainer))
        if "console" in trainer.logger:
            add(ConsoleTracker(first_step, last_step))
        yield trackers


def _shareable_settings(config: Config) -> dict[str, Any]:
    """The config without the values that tend to be credentials."""
    secret_endings = ("key", "token", "secret", "password")

    def masked(value: Any, is_free_form: bool) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            name: "***"
            if is_free_form and isinstance(item, str) and str(name).lower().endswith(secret_endings)
            else masked(item, is_free_form or name in ("reward_kwargs", "ray_init"))
            for name, item in value.items()
        }

    settings: dict[str, Any] = masked(dataclasses.asdict(config), False)
    return settings
