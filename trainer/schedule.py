"""Which steps a run takes, and at which of them it saves and validates."""

import logging

from configs.schema import Config
from trainer.checkpoints.resume import Start
from trainer.data.stream import PromptStream
from trainer.step_log import StepLog
from trainer.tracking.metrics_file import logged_metrics

logger = logging.getLogger("lockstep")


class Schedule:
    def __init__(self, config: Config, start: Start, prompts: PromptStream, is_new_start: bool = True) -> None:
        """`is_new_start` is false where an interrupted run goes on as it was, and so must log nothing extra."""
        self._trainer = config.trainer
        self.first_step = start.progress.step
        self.last_step = self.first_step if config.trainer.val_only else self._last_step(config, prompts)
        logged = logged_metrics(config.trainer.run_folder, self.first_step) if start.is_own else {}
        # An earlier run may have saved this step, and then ended before its log or its validation did.
        self._unlogged = start.progress.metrics if start.is_own and not logged and not config.trainer.val_only else {}
        is_owed = (
            start.is_own and self.validates(self.first_step) and not any(name.startswith("val-") for name in logged)
        )
        is_asked = config.trainer.val_before_train and bool(config.data.val_files) and self.last_step > self.first_step
        self.validates_first = (
            config.trainer.val_only or is_owed or (is_asked and (is_new_start or not self.first_step))
        )

    @property
    def has_work(self) -> bool:
        return self.last_step > self.first_step or self.validates_first or bool(self._unlogged)

    def first_log(self) -> StepLog:
        return StepLog(self.first_step, dict(self._unlogged))

    def saves(self, step: int) -> bool:
        frequency = self._trainer.save_freq or 0
        return (frequency > 0 and step % frequency == 0) or (self._trainer.saves and step == self.last_step)

    def validates(self, step: int) -> bool:
        frequency = self._trainer.test_freq
        return frequency > 0 and (step % frequency == 0 or step == self.last_step)

    def _last_step(self, config: Config, prompts: PromptStream) -> int:
        trainer, done = self._trainer, self.first_step
        last = done + prompts.batches_left(trainer.total_epochs)
        limit = f"total_epochs={trainer.total_epochs}"
        if config.algorithm.filter_groups.enable:  # A step draws as many prompts as it needs, so epochs count in steps.
            last = trainer.total_epochs * (len(prompts) // config.data.train_batch_size)
        if trainer.total_training_steps is not None and trainer.total_training_steps <= last:
            last = trainer.total_training_steps
            limit = f"total_training_steps={trainer.total_training_steps}"
        if last <= done:
            logger.warning(
                f"Nothing to train: the checkpoint is at step {done}, and trainer.{limit} is reached. "
                "Raise that limit to go on, or change trainer.experiment_name to start afresh."
            )
            return done
        logger.info("Training steps %d to %d, the limit set by trainer.%s.", done + 1, last, limit)
        return last
