"""wandb, on a thread of its own: training never waits for it, and outlives its failure."""

import logging
import os
import queue
import threading
from collections.abc import Sequence
from typing import Any

from configs.errors import summarize
from configs.schema import TrainerConfig
from trainer.tracking.dumps import SAMPLE_COLUMNS
from trainer.tracking.step_log import StepLog

logger = logging.getLogger("lockstep")

_START_SECONDS = 60.0
_CLOSE_SECONDS = 120.0
_HURRIED_CLOSE_SECONDS = 10.0
_LOCAL = "metrics.jsonl and the dumps are complete."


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
            run = self._start(settings, run_id)
        except Exception as error:
            logger.warning(
                "wandb did not start, so training goes on alone. Run `wandb login`, or set WANDB_MODE=offline. %s",
                summarize(error),
            )
            return
        finally:
            self._started.set()
        while step := self._steps.get():
            self._try(self._log, run, *step)
        self._try(run.finish, int(self._failed))

    def _start(self, settings: dict[str, Any], run_id: str) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        return wandb.init(
            project=self._config.project_name,
            name=self._config.experiment_name,
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
            config=settings,
            dir=os.environ.get("WANDB_DIR") or self._config.run_folder,
            # Its metadata has the command line, where a key may have been typed.
            settings=wandb.Settings(x_disable_meta=True),
        )

    def _log(self, run: Any, log: StepLog, samples: Sequence[dict[str, Any]]) -> None:
        import wandb

        data: dict[str, Any] = dict(log.metrics)
        if samples:
            # A column has one type in wandb, and ground truths need not.
            rows = [[str(line[name]) if name == "gts" else line[name] for name in SAMPLE_COLUMNS] for line in samples]
            data["val/generations"] = wandb.Table(columns=list(SAMPLE_COLUMNS), data=rows)
        run.log(data, step=log.step, commit=True)

    def _try(self, function: Any, *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            if not self._warned:
                logger.warning(
                    "wandb failed, and may lack some steps. Training goes on. %s %s", _LOCAL, summarize(error)
                )
            self._warned = True
