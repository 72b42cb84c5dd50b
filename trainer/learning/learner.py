"""One step's learning: log-probs and values, advantages, then the critic's and the actor's updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from configs.errors import LockstepError
from configs.schema import (
    ActorRolloutRefConfig,
    AlgorithmConfig,
    CriticConfig,
    KLControlConfig,
    ModelConfig,
    UpdateConfig,
)
from trainer.collection.scored import ScoredSession
from trainer.learning.actor_step import ActorStep, start_gaps, with_start_columns
from trainer.learning.advantages import estimator_of
from trainer.learning.experience import Experience
from trainer.learning.figures import distillation_metrics, gradient_metrics, reward_metrics, supervised_metrics
from trainer.learning.mismatch import correct
from trainer.learning.optimizing import mini_batches, optimize
from trainer.learning.plan import ForwardPass, Goal, UpdatePlan, plan_update
from trainer.learning.session_rewards import SessionRewards
from trainer.learning.teaching import Lesson
from trainer.step_log import StepLog
from workers.cluster.pool import Pool
from workers.cluster.pools import at_once
from workers.model.flops import Work
from workers.roles.handles import PassResult, Role, TrainedRole
from workers.roles.roster import Roles
from workers.tokens.arrays import Bools, Floats, Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ADVANTAGES, LOG_PROBS, OLD_VALUES, REF_LOG_PROBS, RETURNS, Column
from workers.training.learning_rate import learning_rate
from workers.training.losses import kl_estimate
from workers.training.objective import Objective

_Job = tuple[Pool, Callable[[], None]]


@dataclass
class LearnerState:
    kl_coefficient: float
    schedule_steps: dict[str, int] = field(default_factory=dict)  # By role: the steps in which it updated.
    skipped_steps: dict[str, int] = field(default_factory=dict)  # By role: those skipped since it last learnt.


def adapt_kl_coefficient(coefficient: float, measured: float, sequences: int, control: KLControlConfig) -> float:
    error = min(max(measured / control.target_kl - 1, -0.2), 0.2)
    return coefficient * (1 + error * sequences / control.horizon)


class Learner:
    def __init__(
        self,
        algorithm: AlgorithmConfig,
        policy: ActorRolloutRefConfig,
        critic: CriticConfig,
        roles: Roles,
        state: LearnerState,
        *,
        total_steps: int,
        goal: Goal | None = None,
        critic_warmup: int = 0,
        engine_pool: Pool | None = None,
    ) -> None:
        self.state = state
        self._algorithm = algorithm
        self._policy = policy
        self._critic = critic
        self._roles = roles
        self._goal = goal or Goal()
        self._total_steps = total_steps
        self._critic_warmup = critic_warmup
        self._engine_pool = engine_pool

    @cached_property
    def _plan(self) -> UpdatePlan:
        """A run that only validates never looks for the user's estimator and loss."""
        return plan_update(self._algorithm, self._policy, self._critic if self._roles.critic else None, self._goal)

    def learn(
        self, sessions: Sequence[ScoredSession], step: int, before_updates: Callable[[], None] = lambda: None
    ) -> StepLog:
        """`before_updates` is the last chance to give the step up: no weight has changed yet."""
        plan = self._plan
        log = StepLog(step)
        experience = Experience.of(sessions, self._policy.rollout.agent.turn_rewards == "token")
        if plan.correction.is_on:
            experience.require_rollout_log_probs("algorithm.rollout_correction")
        actor = ActorStep(plan, self._roles.actor, log)
        batch = with_start_columns(experience.batch).with_columns(experience.described(plan.reads, step))
        batch = self._after_forward_passes(actor.with_routes(batch), actor, self._lesson(experience, log), log)
        rewards = self._rewards(experience, batch, actor, log) if plan.goal.rewards else None
        with log.timed("adv"):
            keep = None
            if plan.corrects_ahead == "step":
                log.add(actor.mismatch_metrics(batch))
                correction = correct(start_gaps(batch), batch.action_counts, plan.correction)
                batch = correction.applied_to(batch)
                keep = correction.keep
            if rewards:
                kept = rewards if keep is None else rewards.keeping(keep)
                batch = batch.with_columns(self._estimated(kept, actor.with_old_outputs(batch), experience))
                log.advantages = experience.by_output(_with_gaps(batch.columns[ADVANTAGES], keep))

        before_updates()
        self._update(batch, experience.prompts, actor, log)

        if rewards:
            log.add(reward_metrics(experience, rewards.rewards, batch.columns))
        if plan.corrects_ahead != "step":
            log.add(actor.mismatch_metrics(batch))
        log.add(gradient_metrics(batch, needs_advantage=plan.goal.rewards and not plan.goal.teaching))
        log.add(supervised_metrics(log.metrics, batch) if plan.goal.dialogues else distillation_metrics(log.metrics))
        self._log_work(experience.batch, actor, log)
        return log

    def assess(self, sessions: Sequence[ScoredSession], step: int, free_devices: Callable[[], None]) -> StepLog:
        """What validation shows only through a pass: the loss on dialogues, or the distance from the teachers."""
        log = StepLog(step)
        if not (self._goal.dialogues or self._goal.teaching):
            return log
        experience = Experience.of(sessions)
        if not experience.batch.num_actions:
            return log
        free_devices()
        if lesson := self._lesson(experience, StepLog(step)):
            at_once(lesson.jobs())
            log.add(lesson.reverse_kl(self._roles.actor))
        else:
            log.add({"val/loss": -self._roles.actor.read(experience.batch)[LOG_PROBS].mean(dtype=np.float64)})
        return log

    def _lesson(self, experience: Experience, log: StepLog) -> Lesson | None:
        teaching = self._goal.teaching
        if teaching is None:
            return None
        return Lesson(teaching, {name: self._roles.reader(name) for name in teaching.config.teachers}, experience, log)

    def _after_forward_passes(
        self, batch: TokenBatch, actor: ActorStep, lesson: Lesson | None, log: StepLog
    ) -> TokenBatch:
        """With the columns of the plan's forward passes. Roles on different pools run at the same time."""
        added: dict[Column[Any], Any] = {}

        def run(forward: ForwardPass) -> None:
            with log.timed(forward.phase):
                added[forward.column] = self._role_of(forward).output(forward.output, batch, forward.limits)

        jobs: list[_Job] = [(self._role_of(each).pool, partial(run, each)) for each in self._plan.forward_passes]
        if self._plan.start_from == "own pass":
            jobs.append((self._roles.actor.pool, partial(actor.compute_start, batch)))
        if lesson:
            jobs += lesson.jobs()
            added |= lesson.columns
        at_once(jobs)
        return batch.with_columns(added)

    def _rewards(self, experience: Experience, batch: TokenBatch, actor: ActorStep, log: StepLog) -> SessionRewards:
        rewards = experience.rewards_before_kl()
        if self._algorithm.use_kl_in_reward:
            rewards = rewards - self._kl_penalty(batch, actor.old_log_probs(batch), log)
        return experience.session_rewards(rewards, batch.columns.get(OLD_VALUES))

    def _estimated(self, rewards: SessionRewards, batch: TokenBatch, experience: Experience) -> dict[Column[Any], Any]:
        estimator = estimator_of(self._algorithm)
        advantages, returns = estimator.estimate(rewards, estimator.arguments(batch, experience.first_sequences))
        return {ADVANTAGES: advantages, RETURNS: returns}

    def _role_of(self, forward: ForwardPass) -> Role[Any]:
        role: Role[Any] | None = getattr(self._roles, forward.role)
        if role is None:
            raise LockstepError(f"The loss needs {forward.column.name}, but this run has no {forward.role}.")
        return role

    def _kl_penalty(self, batch: TokenBatch, old_log_probs: Floats, log: StepLog) -> Floats:
        """Per action. An adaptive coefficient then moves for the next step."""
        control = self._algorithm.kl_ctrl
        coefficient = self.state.kl_coefficient
        ref_log_probs = torch.tensor(batch.columns[REF_LOG_PROBS])
        kl: Floats = kl_estimate(torch.tensor(old_log_probs), ref_log_probs, self._algorithm.kl_penalty).numpy()
        acted = batch.action_counts > 0
        if acted.any():
            measured = float((batch.sum_per_sequence(kl)[acted] / batch.action_counts[acted]).mean())
            log.add({"actor/reward_kl_penalty": measured, "actor/reward_kl_penalty_coeff": coefficient})
            if control.type == "adaptive":
                self.state.kl_coefficient = adapt_kl_coefficient(coefficient, measured, int(acted.sum()), control)
        return coefficient * kl

    def _update(self, batch: TokenBatch, prompts: int, actor: ActorStep, log: StepLog) -> None:
        """The critic and then the actor, or both at once if their pools differ."""
        roles = self._roles
        jobs: list[_Job] = []
        if roles.critic and self._plan.critic_objective:
            update_critic = partial(self._update_critic, roles.critic, self._plan.critic_objective, batch, prompts, log)
            jobs.append((roles.critic.pool, update_critic))
        if log.step >= self._critic_warmup:
            jobs.append((roles.actor.pool, partial(self._update_actor, actor, batch, prompts, log)))
        else:
            jobs.append((roles.actor.pool, partial(actor.watch, batch)))
        at_once(jobs)

    def _update_actor(self, actor: ActorStep, batch: TokenBatch, prompts: int, log: StepLog) -> None:
        config = self._policy.actor
        actor.update(batch, mini_batches(batch, prompts, config, log.step), self._next_rate(self._roles.actor, config))
        if config.use_kl_loss and self._goal.rewards:
            log.add({"actor/kl_coef": config.kl_loss_coef})

    def _update_critic(
        self, critic: TrainedRole, objective: Objective, batch: TokenBatch, prompts: int, log: StepLog
    ) -> None:
        rate = self._next_rate(critic, self._critic)
        updates = mini_batches(batch, prompts, self._critic, log.step)

        def update(sequences: Ints) -> PassResult | None:
            mini_batch = batch.only(objective.columns).select(sequences)
            if not mini_batch.num_actions:
                return None
            return critic.update(mini_batch, np.arange(len(mini_batch)), objective, rate)

        with log.timed("update_critic"):
            optimize(critic, updates, update, rate, log)

    def _next_rate(self, role: TrainedRole, config: UpdateConfig) -> float:
        """Advances the role's schedule."""
        steps_done = self.state.schedule_steps.get(role.spec.name, 0)
        self.state.schedule_steps[role.spec.name] = steps_done + 1
        return learning_rate(config.optim, steps_done, self._total_steps)

    def _log_work(self, batch: TokenBatch, step: ActorStep, log: StepLog) -> None:
        """Each phase's FLOPs, and the rate at which its pool could do them."""
        actor = self._roles.actor
        critic = self._roles.critic
        whole = Work.of(batch, np.arange(len(batch)))
        updated = Work.of(batch, step.updated_sequences)
        log.work["gen"] = actor.cost.forward(whole), (self._engine_pool or actor.pool).peak_rate
        for forward in self._plan.forward_passes:
            role = self._role_of(forward)
            log.work[forward.phase] = role.cost.forward(whole), role.pool.peak_rate
        if critic:
            passes = _passes_per_update(self._critic, self._critic.model)
            log.work["update_critic"] = passes * critic.cost.forward(whole), critic.pool.peak_rate
        passes = _passes_per_update(self._policy.actor, self._policy.model)
        log.work["update_actor"] = passes * actor.cost.forward(updated), actor.pool.peak_rate
        if step.packed_tokens:
            log.add({"perf/shared_token_ratio": 1 - step.packed_tokens / updated.unshared_tokens})


def _with_gaps(values: Floats, keep: Bools | None) -> Floats:
    """With NaN in the place of each action that was rejected."""
    if keep is None:
        return values
    filled = np.full(len(keep), np.nan)
    filled[keep] = values
    return filled


def _passes_per_update(config: UpdateConfig, model: ModelConfig) -> int:
    """In forward passes. A backward pass is two, or one where the weights need no gradient."""
    return config.ppo_epochs * (2 if model.uses_lora else 3)
