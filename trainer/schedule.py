"""Which steps a run takes, and at which of them it saves and validates."""

import logging
from typing import NamedTuple

from configs.schema import DataConfig, TrainerConfig
from trainer.checkpoints.resume import Start
from trainer.data.stream import PromptStream
from trainer.step_log import VALIDATION, Metrics, StepLog
from trainer.tracking.metrics_file import logged_metrics

logger = logging.getLogger("lockstep")


class Limit(NamedTuple):
    step: int
    setting: str  # The one that ends the run there, with its value.


def limit_of(config: TrainerConfig, data: DataConfig, done: int, prompts: PromptStream, refills: bool) -> Limit:
    if refills:  # A step draws as many prompts as it needs, so epochs count in steps.
        by_epochs = config.total_epochs * (len(prompts) // data.train_batch_size)
    else:
        by_epochs = done + prompts.batches_left(config.total_epochs)
    if config.total_training_steps is not None and config.total_training_steps <= by_epochs:
        return Limit(config.total_training_steps, f"trainer.total_training_steps={config.total_training_steps}")
    return Limit(by_epochs, f"trainer.total_epochs={config.total_epochs}")


class Schedule:
    def __init__(
        self,
        config: TrainerConfig,
        data: DataConfig,
        start: Start,
        prompts: PromptStream,
        *,
        refills: bool,
        is_new_start: bool,
    ) -> None:
        """`is_new_start` is false where an interrupted run goes on as it was, and so must log nothing extra."""
        self._config = config
        steps_in = {"step": 1, "epoch": len(prompts) // data.train_batch_size}
        self._save_every = (config.save_freq or 0) * steps_in[config.save_freq_unit]
        self._test_every = config.test_freq * steps_in[config.test_freq_unit]
        self._validates_last = config.test_freq > 0 or (config.supervised and data.has_validation)
        self.first_step = start.progress.step  # It is done already.
        self.last_step = self.first_step
        if not config.val_only:
            self.last_step = self._last_step(start, limit_of(config, data, self.first_step, prompts, refills))
        self._unlogged: Metrics = {}
        owes_validation = False
        if start.is_own:  # An earlier run may have saved this step, and then ended before its log or its validation.
            logged = logged_metrics(config.run_folder, self.first_step)
            if not logged and not config.val_only:
                self._unlogged = start.progress.metrics
            owes_validation = self.validates(self.first_step) and not any(
                name.startswith(VALIDATION) for name in logged
            )
        wants_validation = config.val_before_train and data.has_validation and bool(self.steps)
        begins = is_new_start or not self.first_step
        self.validates_first = config.val_only or owes_validation or (wants_validation and begins)

    @property
    def steps(self) -> range:
        return range(self.first_step + 1, self.last_step + 1)

    @property
    def has_work(self) -> bool:
        return bool(self.steps) or self.validates_first or bool(self._unlogged)

    def first_log(self) -> StepLog:
        return StepLog(self.first_step, dict(self._unlogged))

    def saves(self, step: int) -> bool:
        is_due = self._save_every > 0 and step % self._save_every == 0
        return is_due or (self._config.saves and step == self.last_step)

    def validates(self, step: int) -> bool:
        is_due = self._test_every > 0 and step % self._test_every == 0
        return is_due or (self._validates_last and step == self.last_step)

    def _last_step(self, start: Start, limit: Limit) -> int:
        done = self.first_step
        if limit.step <= done:
            logger.warning(
                f"Nothing to train: the checkpoint is at step {done}, and {limit.setting} is reached. "
                f"Raise that limit to go on, or change trainer.experiment_name to start afresh.{start.export_advice}"
            )
            return done
        logger.info("Training steps %d to %d, the limit set by %s.", done + 1, limit.step, limit.setting)
        return limit.step
