"""The fit loop."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from configs.schema import Config
from rollout.engines.protocol import Engine
from trainer.checkpoints.manifest import Progress
from trainer.checkpoints.rescue import Rescue
from trainer.checkpoints.saving import Saver
from trainer.collection.collect import ScoredSession
from trainer.collection.sampling import Sampler
from trainer.data.stream import as_prompts
from trainer.learning.learner import Learner
from trainer.preflight.inputs import Inputs
from trainer.profiling import profiled
from trainer.report.excerpt import keep_excerpt
from trainer.report.picking import Split, excerpt_folder
from trainer.run.skipped_updates import SkipWatch
from trainer.run.stopping import Stop
from trainer.schedule import Schedule
from trainer.step_log import StepLog
from trainer.tracking.dumps import Dumper
from trainer.tracking.speed_metrics import speed_metrics
from trainer.tracking.trackers import Tracker
from trainer.tracking.training_metrics import session_metrics
from trainer.tracking.validation_metrics import validation_metrics
from workers.roles.roster import Roles


@dataclass
class Trainer:
    config: Config
    inputs: Inputs
    schedule: Schedule
    roles: Roles
    engine: Engine
    sampler: Sampler
    learner: Learner
    saver: Saver
    rescue: Rescue
    trackers: Sequence[Tracker]
    stop: Stop
    progress: Progress  # After the last completed step.

    def fit(self) -> None:
        self.engine.sync_weights()
        skips = SkipWatch(self.config.trainer.max_skipped_steps, self.schedule.last_step)
        with self.stop.reacting(self.sampler.collector.abandon), self.rescue.on_any_ending():
            self._close_step(self.schedule.first_log(), self.schedule.validates_first)
            for step in range(self.progress.step + 1, self.schedule.last_step + 1):
                log = self.train(step)
                self._close_step(log, self.schedule.validates(step))
                skips.check(log)

    def train(self, step: int) -> StepLog:
        log = StepLog(step)
        rollout = self.config.actor_rollout_ref.rollout
        with profiled(step, self.config.trainer, self.roles), log.timed("step", reports=False):
            busy_before = self.engine.occupancy.seconds
            sessions = self.sampler.sample(log)
            log.replicas_busy_seconds = self.engine.occupancy.seconds - busy_before
            log.add(session_metrics(sessions, self.inputs.renderer.format.max_length, rollout.response_length))
            self.stop.check()
            with log.timed("sleep"):
                self.engine.sleep()
            learned = self.learner.learn(sessions, step, self._before_updates)
            log.add(learned.metrics)
            log.work |= learned.work
            position = self.sampler.prompts.position
            state = copy.deepcopy(self.learner.state)
            self.progress = Progress(step, position, state, log.metrics)
            is_asked = self.schedule.saves(step)
            is_final = is_asked and step == self.schedule.last_step
            self.rescue.step_completed(self.progress, is_final)
            # Before the checkpoint, as a resume starts after this step.
            self._dump("train", log, sessions)
            if is_asked or self.saver.is_overdue:
                self._save(log, exports_actor=is_final, is_provisional=not (is_asked or self.saver.keeps_clock_saves))
            if not self.stop.signal:
                with log.timed("update_weights"):
                    self.engine.sync_weights()
        log.add(speed_metrics(log, sessions, self.roles.actor.shards.size))
        return log

    def _before_updates(self) -> None:
        self.stop.check()
        self.rescue.weights_will_change()

    def _close_step(self, log: StepLog, validates: bool) -> None:
        """Dumps come first: whoever sees a step in a tracker can rely on its files."""
        settings, samples = self.config.trainer, []
        try:
            if validates:
                sessions = self._validate(log)
                # The same samples every time, so that they can be followed through the run.
                shown = np.random.default_rng(settings.seed).permutation(len(sessions))[: settings.log_val_generations]
                lines = self._dumper.lines(log.step, [sessions[index] for index in shown])
                samples = [line for line in lines if line["is_final"]]
        finally:  # A resume starts after this step, so its records must not depend on validation.
            for tracker in self.trackers if log.metrics else ():
                tracker.log(log, samples)
        if validates and not settings.val_only:
            self.saver.keeper.check_metric(log.metrics)
        if log.step < self.schedule.last_step or not self.schedule.saves(log.step):
            self.stop.check()

    def _validate(self, log: StepLog) -> list[ScoredSession]:
        self.stop.check()
        settings = self.config.trainer
        plan = dataclasses.replace(self.inputs.val_plan, step=log.step)
        prompts = as_prompts(self.inputs.val_rows, label="val")
        with log.timed("testing", reports=False):
            sessions = self.sampler.collector.collect(prompts, plan, self.config.data.val_batch_size).sessions
            metrics = validation_metrics(sessions)
            self._dump("validation", log, sessions)
        if log.step and not settings.val_only:
            is_saved = self.saver.latest == log.step
            if not is_saved and self.saver.keeper.is_among_best(log.step, metrics):
                self.engine.sleep()
                self._save(log, exports_actor=True)
            if self.saver.latest == log.step:
                self.saver.keeper.record(log.step, metrics, only_if_best=not is_saved)
        log.add(metrics)
        return sessions

    def _save(self, log: StepLog, exports_actor: bool, is_provisional: bool = False) -> None:
        with log.timed("save_checkpoint"):
            self.saver.save(self.progress, self.roles, exports_actor, is_provisional)

    def _dump(self, split: Split, log: StepLog, sessions: Sequence[ScoredSession]) -> None:
        settings = self.config.trainer
        with log.timed("dump"):
            if folder := settings.dump_folders.get(split):
                self._dumper.write(folder, log.step, sessions)
            keep_excerpt(self._dumper, excerpt_folder(settings.run_folder, split), log.step, sessions)

    @property
    def _dumper(self) -> Dumper:
        return Dumper(self.inputs.renderer.tokenizer, self.config.trainer.dump_token_ids)
