"""The fit loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from configs.schema import Config
from rollout.engine import Engine
from trainer.checkpoints import Checkpoints, Progress
from trainer.collect import Collector, ScoredSession
from trainer.data.stream import PromptStream, as_prompts
from trainer.learning.experience import Experience
from trainer.inputs import Inputs
from trainer.learning.learner import Learner
from trainer.tracking.dumps import Dumper
from trainer.tracking.step_log import StepLog
from trainer.tracking.trackers import Tracker
from trainer.tracking.training_metrics import session_metrics, speed_metrics
from trainer.tracking.validation_metrics import validation_metrics
from workers.training.roles import Roles


def is_due(step: int, frequency: int, last_step: int) -> bool:
    return frequency > 0 and (step % frequency == 0 or step == last_step)


@dataclass
class Trainer:
    config: Config
    inputs: Inputs
    prompts: PromptStream
    roles: Roles
    engine: Engine
    collector: Collector
    learner: Learner
    checkpoints: Checkpoints
    trackers: Sequence[Tracker]
    last_step: int
    validate_first: bool

    def fit(self) -> None:
        settings, log = self.config.trainer, StepLog(self.checkpoints.start.step)
        places_turn_rewards = self.config.actor_rollout_ref.rollout.agent.turn_rewards == "token"
        self.engine.sync_weights()
        if self.validate_first:
            self._publish(log, [], self._validate(log))
        for step in range(log.step + 1, self.last_step + 1):
            log = StepLog(step)
            with log.timed("step"):
                sessions = self._roll_out(log)
                self.engine.sleep()
                self.learner.learn(Experience.of(sessions, places_turn_rewards), log)
                if is_due(step, settings.save_freq, self.last_step):
                    self._save(log)
                with log.timed("update_weights"):
                    self.engine.sync_weights()
            log.add(speed_metrics(log.metrics, sessions, self.roles.actor.shards.size))
            validated = []
            try:
                if is_due(step, settings.test_freq, self.last_step):
                    validated = self._validate(log)
            finally:  # A resume starts after this step, so its records must not depend on validation.
                self._publish(log, sessions, validated)

    def _roll_out(self, log: StepLog) -> list[ScoredSession]:
        plan = self.inputs.train_plan
        collected = self.collector.collect(self.prompts.draw(log.step), plan)
        log.add({"global_step": log.step, "epoch": self.prompts.position.epoch}, prefix="training/")
        log.add({"gen": collected.generation_seconds, "reward": collected.scoring_seconds}, prefix="timing_s/")
        log.add(session_metrics(collected.sessions, self.inputs.renderer.format.max_length, plan.response_length))
        return collected.sessions

    def _save(self, log: StepLog) -> None:
        with log.timed("save_checkpoint"):
            progress = Progress(log.step, self.prompts.position, self.learner.state)
            self.checkpoints.save(progress, self.roles, self.inputs.renderer.tokenizer, log.step == self.last_step)

    def _validate(self, log: StepLog) -> list[ScoredSession]:
        prompts = as_prompts(self.inputs.val_rows, label="val")
        with log.timed("testing"):
            sessions = self.collector.collect(prompts, self.inputs.val_plan, self.config.data.val_batch_size).sessions
            log.add(validation_metrics(sessions))
        return sessions

    def _publish(self, log: StepLog, trained: list[ScoredSession], validated: list[ScoredSession]) -> None:
        """Dumps come first: whoever sees a step in a tracker can rely on its files."""
        settings = self.config.trainer
        dumper = Dumper(self.inputs.renderer.tokenizer, settings.dump_token_ids)
        for folder, sessions in [(settings.rollout_data_dir, trained), (settings.validation_data_dir, validated)]:
            if folder and sessions:
                dumper.write(folder, log.step, sessions)
        # The same samples every time, so that they can be followed through the run.
        shown = np.random.default_rng(settings.seed).permutation(len(validated))[: settings.log_val_generations]
        samples = [line for line in dumper.lines(log.step, [validated[index] for index in shown]) if line["is_final"]]
        for tracker in self.trackers:
            tracker.log(log, samples)
