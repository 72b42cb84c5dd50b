"""wandb, on a thread of its own: training never waits for it, and outlives its failure."""

import logging
import os
import queue
import threading
from collections.abc import Sequence
from typing import Any

from configs.errors import summarize
from configs.schema import TrainerConfig
from trainer.step_log import StepLog
from trainer.tracking.dumps import PICTURES, SAMPLE_COLUMNS
from trainer.tracking.image_files import thumbnail
from trainer.tracking.metrics_file import logged_metrics

logger = logging.getLogger("lockstep")

_START_SECONDS = 60.0
_CLOSE_SECONDS = 120.0
_HURRIED_CLOSE_SECONDS = 10.0
_STEP = "training/global_step"
_LOCAL = "metrics.jsonl and the dumps are complete."


class _Run:
    """wandb drops a step that is not above its last one, and a resume may repeat steps."""

    def __init__(self, config: TrainerConfig, settings: dict[str, Any], run_id: str) -> None:
        self._config = config
        self._settings = settings
        self._starts_the_service = "WANDB_SERVICE" not in os.environ  # Else the caller has it for runs of its own.
        # An evaluation is a run of its own, since the training that it evaluates may still be going on.
        self._id = os.environ.get("WANDB_RUN_ID") or (None if config.val_only else run_id)
        self._open(resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow")
        # The run's `step` is 0 until it has logged, even after a resume.
        self._next_step: int = self._run.summary.get("_step", -1) + 1 if self._run.resumed else 0
        self._has_logged = False

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        data: dict[str, Any] = {**log.metrics, _STEP: log.step}
        is_first = not self._has_logged
        self._has_logged = True
        if is_first and log.step < self._next_step:
            if self._may_rewind(log.step) and self._rewind(log.step):
                # It may be only a validation, which adds to the step that the rewind has just dropped.
                data = logged_metrics(self._config.run_folder, log.step) | data
            else:
                self._chart_against_our_steps(log.step)
        if samples:
            data["val/generations"] = _table(samples)
        wandb_step = max(log.step, self._next_step)
        self._next_step = wandb_step + 1
        self._run.log(data, step=wandb_step, commit=True)

    def finish(self, exit_code: int) -> None:
        import wandb

        self._run.finish(exit_code)
        if self._starts_the_service:
            wandb.teardown(exit_code)

    def _chart_against_our_steps(self, repeated_step: int) -> None:
        self._run.define_metric("*", step_metric=_STEP)
        logger.warning(
            "wandb already has step %d and keeps it. New values follow the old ones, so wandb's own Step is "
            "ahead: chart against %s.",
            repeated_step,
            _STEP,
        )

    def _may_rewind(self, step: int) -> bool:
        """Only a resumed training may drop steps, and only while wandb's steps are ours."""
        is_resumed_training = step > 1 and not self._config.val_only
        return is_resumed_training and self._run.summary.get(_STEP) == self._next_step - 1

    def _rewind(self, step: int) -> bool:
        """Drops this step and the later ones. Not every server or account allows it."""
        import wandb

        self._run.finish()  # wandb rewinds no run that it takes to be alive.
        try:
            self._open(resume_from=f"{self._id}?_step={step - 1}")
        except Exception as error:
            logger.warning("wandb cannot rewind the run. %s", summarize(error))
            wandb.teardown()  # Its service would otherwise answer every start of this id with the same error.
            self._open(resume="allow")
            return False
        self._next_step = step
        return True

    def _open(self, **continuation: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run: Any = wandb.init(
            project=self._config.project_name,
            name=self._config.experiment_name,
            id=self._id,
            config=self._settings,
            reinit="create_new",  # The caller may have a run of its own.
            dir=os.environ.get("WANDB_DIR") or self._config.run_folder,
            # Its metadata has the command line, where a key may have been typed.
            settings=wandb.Settings(x_disable_meta=True),
            **continuation,
        )


def _table(lines: Sequence[dict[str, Any]]) -> Any:
    import wandb

    table = wandb.Table(columns=list(SAMPLE_COLUMNS), data=[_cells(line) for line in lines])
    if any(line.get(PICTURES) for line in lines):
        cells = []
        for line in lines:
            cells.append([wandb.Image(thumbnail(each.open()), caption=each.name) for each in line[PICTURES]] or None)
        table.add_column("images", cells, optional=True)
    return table


def _cells(line: dict[str, Any]) -> list[Any]:
    """A column has one type in wandb, and ground truths need not."""
    return [str(line[name]) if name == "gts" else line[name] for name in SAMPLE_COLUMNS]


class WandbTracker:
    def __init__(self, config: TrainerConfig, settings: dict[str, Any], run_id: str) -> None:
        self._config = config
        self._failed = False
        self._warned = False
        self._steps: queue.SimpleQueue[tuple[StepLog, Sequence[dict[str, Any]]] | None] = queue.SimpleQueue()
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._serve, args=(settings, run_id), name="wandb", daemon=True)
        self._thread.start()
        if not self._started.wait(min(_START_SECONDS, config.stall_seconds)):  # It may be asking for a login.
            logger.warning("wandb has not started yet. Training goes on, and wandb gets every step once it has.")

    def log(self, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        if self._thread.is_alive():
            self._steps.put((StepLog(log.step, dict(log.metrics)), samples))

    def close(self, failed: bool) -> None:
        self._failed = failed
        limit = min(_HURRIED_CLOSE_SECONDS if failed else _CLOSE_SECONDS, self._config.stall_seconds)
        self._steps.put(None)
        self._thread.join(limit)
        if self._thread.is_alive():
            logger.warning("wandb did not finish within %g s, and is left behind. %s", limit, _LOCAL)

    def _serve(self, settings: dict[str, Any], run_id: str) -> None:
        try:
            run = _Run(self._config, settings, run_id)
        except Exception as error:
            logger.warning(
                "wandb did not start, so training goes on alone. Run `wandb login`, or set WANDB_MODE=offline. %s",
                summarize(error),
            )
            return
        finally:
            self._started.set()
        while step := self._steps.get():
            self._try(run.log, *step)
        self._try(run.finish, int(self._failed))

    def _try(self, function: Any, *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            if not self._warned:
                logger.warning(
                    "wandb failed, and may lack some steps. Training goes on. %s %s", _LOCAL, summarize(error)
                )
            self._warned = True
