"""Which steps a run takes, and at which of them it saves and validates."""

import logging

from configs.schema import DataConfig, TrainerConfig
from trainer.checkpoints.resume import Start
from trainer.data.stream import PromptStream
from trainer.step_log import Metrics, StepLog
from trainer.tracking.metrics_file import logged_metrics

logger = logging.getLogger("lockstep")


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
        self.first_step = start.progress.step  # It is done already.
        self.last_step = self.first_step
        if not config.val_only:
            self.last_step = self._last_step(self._steps_in_all_epochs(data, prompts, refills))
        self._unlogged: Metrics = {}
        owes_validation = False
        if start.is_own:  # An earlier run may have saved this step, and then ended before its log or its validation.
            logged = logged_metrics(config.run_folder, self.first_step)
            if not logged and not config.val_only:
                self._unlogged = start.progress.metrics
            owes_validation = self.validates(self.first_step) and not any(name.startswith("val-") for name in logged)
        wants_validation = config.val_before_train and bool(data.val_files) and bool(self.steps)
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
        frequency = self._config.save_freq or 0
        return (frequency > 0 and step % frequency == 0) or (self._config.saves and step == self.last_step)

    def validates(self, step: int) -> bool:
        frequency = self._config.test_freq
        return frequency > 0 and (step % frequency == 0 or step == self.last_step)

    def _steps_in_all_epochs(self, data: DataConfig, prompts: PromptStream, refills: bool) -> int:
        if refills:  # A step draws as many prompts as it needs, so epochs count in steps.
            return self._config.total_epochs * (len(prompts) // data.train_batch_size)
        return self.first_step + prompts.batches_left(self._config.total_epochs)

    def _last_step(self, by_epochs: int) -> int:
        config = self._config
        done = self.first_step
        last = by_epochs
        limit = f"total_epochs={config.total_epochs}"
        if config.total_training_steps is not None and config.total_training_steps <= last:
            last = config.total_training_steps
            limit = f"total_training_steps={config.total_training_steps}"
        if last <= done:
            logger.warning(
                f"Nothing to train: the checkpoint is at step {done}, and trainer.{limit} is reached. "
                "Raise that limit to go on, or change trainer.experiment_name to start afresh."
            )
            return done
        logger.info("Training steps %d to %d, the limit set by trainer.%s.", done + 1, last, limit)
        return last
