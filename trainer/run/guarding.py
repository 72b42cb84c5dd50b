"""What goes around the fit loop: stopping at a signal, saving after an error, and watching over its steps."""

from dataclasses import dataclass

from configs.schema import TrainerConfig
from trainer.checkpoints.rescue import Rescue
from trainer.collection.source import Batch
from trainer.fit import Trainer
from trainer.run.profiling import profiled
from trainer.run.skipped_updates import SkipWatch
from trainer.run.stopping import Stop
from trainer.step_log import StepLog
from workers.roles.roster import Roles


@dataclass
class Guarded(Trainer):
    config: TrainerConfig
    roles: Roles
    stop: Stop
    rescue: Rescue
    skips: SkipWatch

    def fit(self) -> None:
        with self.stop.reacting(self.source.abandon), self.rescue.on_any_ending():
            super().fit()

    def train(self, step: int) -> StepLog:
        with profiled(step, self.config, self.roles):
            return super().train(step)

    def before_updates(self) -> None:
        self.stop.check()
        self.checkpoints.saver.check()
        self.rescue.weights_will_change()

    def learn(self, batch: Batch, log: StepLog) -> None:
        super().learn(batch, log)
        self.skips.count(log)
        self.rescue.step_completed(self.checkpoints.progress(log), self.checkpoints.is_final(log.step))

    def conclude(self, log: StepLog, validates: bool) -> None:
        super().conclude(log, validates)
        self.checkpoints.saver.check()
        if validates and not self.config.val_only:
            self.checkpoints.saver.keeper.check_metric(log.metrics)
        if not self.checkpoints.is_final(log.step):  # Then the run is complete, whatever signal has come.
            self.stop.check()
        if log.step > self.schedule.first_step:
            self.skips.check(log.step)
