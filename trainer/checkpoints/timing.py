"""When a run saves: at the steps that were asked for, by the clock, and after one of its best validations."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from trainer.checkpoints.keeping import Validated
from trainer.checkpoints.manifest import Progress
from trainer.checkpoints.saving import Saver
from trainer.collection.source import BatchSource
from trainer.learning.learner import LearnerState
from trainer.step_log import Metrics, StepLog
from workers.roles.roster import Roles


@dataclass(frozen=True)
class Checkpoints:
    saver: Saver
    roles: Roles
    source: BatchSource
    learner_state: LearnerState  # The live one.
    is_asked: Callable[[int], bool]  # Whether a step is to be saved.
    last_step: int
    val_only: bool
    has_failed: Callable[[int], bool]  # Whether the run is to end with an error after the step that it has just taken.

    def progress(self, log: StepLog) -> Progress:
        """Call it after the step's updates."""
        state = self.source.state
        learner = copy.deepcopy(self.learner_state)
        policy_state = copy.deepcopy(dict(state.batch_policy))
        return Progress(log.step, state.data, learner, log.metrics, policy_state, state.unfinished)

    def is_final(self, step: int) -> bool:
        """Whether the run is to end by saving and exporting this step."""
        return step == self.last_step and self.is_asked(step) and not self.has_failed(step)

    def save_if_due(self, log: StepLog) -> None:
        is_asked = self.is_asked(log.step)
        if is_asked or self.saver.is_overdue:
            is_provisional = not (is_asked or self.saver.keeps_clock_saves)
            self._save(log, self.is_final(log.step), is_provisional)

    def keep_if_best(self, log: StepLog, validation: Metrics) -> None:
        if not log.step or self.val_only:
            return
        saver = self.saver
        was_saved = saver.last_begun == log.step
        if not was_saved and saver.is_among_best(log.step, validation):
            self.source.free_devices()
            self._save(log, exports_actor=True, is_provisional=False)
        if saver.last_begun == log.step:
            saver.record(log.step, Validated(dict(validation), only_if_best=not was_saved))

    def wait_until_written(self) -> None:
        self.saver.wait()

    def _save(self, log: StepLog, exports_actor: bool, is_provisional: bool) -> None:
        with log.timed("save_checkpoint"):
            self.saver.save(self.progress(log), self.roles, exports_actor, is_provisional, self.source.state.ledger)
