"""One step's learning: log-probs and values, advantages, then the critic's and the actor's updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from configs.schema import (
    ActorRolloutRefConfig,
    AlgorithmConfig,
    CriticConfig,
    KLControlConfig,
    ModelConfig,
    PassLimits,
    UpdateConfig,
)
from trainer.collection.collect import ScoredSession
from trainer.learning.actor_step import ActorStep
from trainer.learning.advantages import estimate
from trainer.learning.experience import Experience
from trainer.learning.figures import reward_metrics
from trainer.learning.optimizing import action_weights, mini_batches, optimize
from trainer.step_log import StepLog
from workers.arrays import Floats, Ints
from workers.batch import TokenBatch
from workers.cluster.pool import Pool
from workers.cluster.pools import at_once
from workers.flops import Work
from workers.training.learning_rate import learning_rate
from workers.training.losses import ValueObjective, kl_estimate
from workers.training.roles import PassResult, Role, TrainedRole
from workers.training.roster import Roles


@dataclass
class LearnerState:
    kl_coefficient: float
    schedule_steps: dict[str, int] = field(default_factory=dict)  # By role: the steps in which it updated.


def adapt_kl_coefficient(coefficient: float, measured: float, rows: int, control: KLControlConfig) -> float:
    return coefficient * (1 + min(max(measured / control.target_kl - 1, -0.2), 0.2) * rows / control.horizon)


def _passes_per_update(config: UpdateConfig, model: ModelConfig) -> int:
    """In forward passes. A backward pass is two, or one where the weights need no gradient."""
    return config.ppo_epochs * (2 if model.uses_lora else 3)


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
        critic_warmup: int = 0,
        engine_rate: float | None = None,
    ) -> None:
        """`engine_rate` is the FLOP/s of the engine's pool."""
        self.state = state
        self._algorithm = algorithm
        self._policy = policy
        self._critic = critic
        self._roles = roles
        self._total_steps = total_steps
        self._critic_warmup = critic_warmup
        self._engine_rate = engine_rate

    def learn(
        self, sessions: Sequence[ScoredSession], step: int, before_updates: Callable[[], None] = lambda: None
    ) -> StepLog:
        """`before_updates` is the last chance to give the step up: no weight has changed yet."""
        roles = self._roles
        log = StepLog(step)
        experience = Experience.of(sessions, self._policy.rollout.agent.turn_rewards == "token")
        actor = ActorStep(self._algorithm, self._policy, roles.actor, experience, log)
        rewards = experience.action_scores()
        ref_log_probs, values = self._forward_passes(actor, log)
        if self._algorithm.use_kl_in_reward and ref_log_probs is not None:
            rewards = rewards - self._kl_penalty(actor.batch, actor.old_log_probs, ref_log_probs, log)
        with log.timed("adv"):
            episodes = experience.episodes(rewards, values)
            if (keep := actor.reject()) is not None:
                episodes = episodes.keeping(keep)
                ref_log_probs = None if ref_log_probs is None else ref_log_probs[keep]
            advantages, returns = estimate(episodes, self._algorithm)
        before_updates()
        updates: list[tuple[Pool, Callable[[], None]]] = []
        if (critic := roles.critic) and episodes.values is not None:
            rows = mini_batches(actor.batch, experience.prompts, critic.config, log.step)
            update_critic = partial(self._update_critic, critic, actor.batch, rows, returns, episodes.values, log)
            updates.append((critic.pool, update_critic))
        if log.step >= self._critic_warmup:
            update_actor = partial(actor.update, advantages, ref_log_probs, self._next_rate(roles.actor))
            updates.append((roles.actor.pool, update_actor))
        else:
            updates.append((roles.actor.pool, actor.watch))
        at_once(updates)
        log.add(reward_metrics(experience, rewards, advantages, returns, episodes.values))
        actor.log_mismatch()
        self._log_work(experience.batch, actor, log)
        return log

    def _log_work(self, batch: TokenBatch, step: ActorStep, log: StepLog) -> None:
        actor = self._roles.actor
        reference = self._roles.reference
        critic = self._roles.critic
        whole = Work.of(batch, np.arange(len(batch)))
        updated = whole if len(step.updated_rows) == len(batch) else Work.of(batch, step.updated_rows)
        log.work["gen"] = actor.cost.forward(whole), self._engine_rate or actor.pool.peak_rate
        for phase, role, work, passes in [
            ("ref", reference, whole, 1),
            ("values", critic, whole, 1),
            ("update_critic", critic, whole, _passes_per_update(self._critic, self._critic.model)),
            ("update_actor", actor, updated, _passes_per_update(actor.config, self._policy.model)),
        ]:
            if role:
                log.work[phase] = passes * role.cost.forward(work), role.pool.peak_rate
        if step.packed_tokens:
            log.add({"perf/shared_token_ratio": 1 - step.packed_tokens / updated.unshared_tokens})

    def _forward_passes(self, actor: ActorStep, log: StepLog) -> tuple[Floats | None, Floats | None]:
        """The reference's log-probs and the values. The old log-probs too, if the advantages need them."""
        roles = self._roles
        results: dict[str, Floats] = {}

        def score(phase: str, role: Role[Any], limits: PassLimits) -> None:
            with log.timed(phase):
                results[phase] = role.scores(actor.batch, limits)

        jobs: list[tuple[Pool, Callable[[], None]]] = []
        for phase, role, limits in [
            ("ref", roles.reference, self._policy.ref.pass_limits),
            ("values", roles.critic, self._critic.pass_limits),
        ]:
            if role:
                jobs.append((role.pool, partial(score, phase, role, limits)))
        if actor.needs_old_first:
            jobs.append((roles.actor.pool, actor.compute_all_old))
        at_once(jobs)
        return results.get("ref"), results.get("values")

    def _kl_penalty(self, batch: TokenBatch, log_probs: Floats, ref_log_probs: Floats, log: StepLog) -> Floats:
        algorithm = self._algorithm
        coefficient = self.state.kl_coefficient
        acted = batch.action_counts > 0
        kl: Floats = kl_estimate(torch.tensor(log_probs), torch.tensor(ref_log_probs), algorithm.kl_penalty).numpy()
        if acted.any():
            measured = float((batch.sum_per_row(kl)[acted] / batch.action_counts[acted]).mean())
            log.add({"actor/reward_kl_penalty": measured, "actor/reward_kl_penalty_coeff": coefficient})
            if algorithm.kl_ctrl.type == "adaptive":
                rows = int(acted.sum())
                self.state.kl_coefficient = adapt_kl_coefficient(coefficient, measured, rows, algorithm.kl_ctrl)
        return coefficient * kl

    def _update_critic(
        self, critic: TrainedRole, batch: TokenBatch, updates: list[Ints], returns: Floats, values: Floats, log: StepLog
    ) -> None:
        config, rate = self._critic, self._next_rate(critic)

        def update(rows: Ints) -> PassResult | None:
            own, actions = batch.select(rows), batch.actions_of(rows)
            objective = ValueObjective(action_weights(own, config), config, returns[actions], values[actions])
            return critic.update(own, np.arange(len(rows)), objective, rate) if len(actions) else None

        with log.timed("update_critic"):
            optimize(critic, updates, update, rate, log)

    def _next_rate(self, role: TrainedRole) -> float:
        """Advances the role's schedule."""
        steps_done = self.state.schedule_steps.get(role.shards.name, 0)
        self.state.schedule_steps[role.shards.name] = steps_done + 1
        return learning_rate(role.config.optim, steps_done, self._total_steps)
