"""The algorithm. What keeps a run safe from signals and errors is around it, in `run/guarding.py`."""

from dataclasses import dataclass

from trainer.checkpoints.timing import Checkpoints
from trainer.collection.source import Batch, BatchSource
from trainer.learning.figures import no_gradient_share
from trainer.learning.learner import Learner
from trainer.recording import Recorder
from trainer.schedule import Schedule
from trainer.step_log import StepLog


@dataclass
class Trainer:
    schedule: Schedule
    source: BatchSource
    learner: Learner
    checkpoints: Checkpoints
    recorder: Recorder

    def fit(self) -> None:
        self.source.follow_actor(self.schedule.first_step)
        self.conclude(self.schedule.first_log(), self.schedule.validates_first)
        for step in self.schedule.steps:
            self.conclude(self.train(step), self.schedule.validates(step))
        self.checkpoints.wait_until_written()

    def train(self, step: int) -> StepLog:
        log = StepLog(step)
        with log.timed("step", reports=False):
            batch = self.source.next_batch(step)  # Prompts, sessions, scores.
            log.merge(batch.log)
            self.learn(batch, log)  # Advantages, then the critic's and the actor's updates.
            self.recorder.dump("train", batch.sessions, log)
            self.checkpoints.save_if_due(log)  # It is written while the run goes on.
            log.merge(self.source.follow_actor(step))  # The weight sync.
        self.recorder.add_speed(batch.sessions, log)
        return log

    def learn(self, batch: Batch, log: StepLog) -> None:
        log.merge(self.learner.learn(batch.sessions, log.step, self.before_updates))
        log.add(no_gradient_share(log.metrics))

    def before_updates(self) -> None:
        """Up to here, no weight has changed."""

    def conclude(self, log: StepLog, validates: bool) -> None:
        with self.recorder.logging_afterwards(log):
            if validates:
                with log.timed("testing", reports=False):
                    batch = self.source.validate(log.step)
                    batch.log.merge(self.learner.assess(batch.sessions, log.step, self.source.free_devices))
                    self.recorder.dump("validation", batch.sessions, log)
                self.checkpoints.keep_if_best(log, batch.log.metrics)
                log.merge(batch.log)
