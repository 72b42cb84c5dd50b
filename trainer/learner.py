"""One step's learning: log-probs and values, advantages, then the critic's and the actor's updates."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from configs.schema import Config, PassLimits, UpdateConfig
from trainer import advantages
from trainer.experience import Experience
from trainer.tracking import training_metrics
from trainer.tracking.policy_metrics import policy_metrics
from trainer.tracking.step_log import StepLog
from workers.batch import Floats, Ints, TokenBatch
from workers.cluster.pool import Pool
from workers.cluster.pools import at_once
from workers.training.losses import PolicyObjective, ValueObjective, kl_estimate, row_weights
from workers.training.roles import PassResult, Role, Roles, TrainedRole
from workers.training.schedule import learning_rate

logger = logging.getLogger("lockstep")


@dataclass
class LearnerState:
    kl_coefficient: float
    schedule_steps: dict[str, int] = field(default_factory=dict)  # By role: the steps in which it updated.


@dataclass
class _OldPolicy:
    """Log-probs and entropy before this step's updates, per action. NaN until a pass has computed them."""

    log_probs: Floats
    entropy: Floats

    def record(self, result: PassResult) -> None:
        self.log_probs[result.actions] = result.scores
        if result.entropy is not None:
            self.entropy[result.actions] = result.entropy


def mini_batches(batch: TokenBatch, groups: int, config: UpdateConfig, step: int) -> list[Ints]:
    """The rows of each optimizer step, over all epochs. Groups stay whole, and the layout plays no part."""
    size = config.ppo_mini_batch_size
    result: list[Ints] = []
    for epoch in range(config.ppo_epochs):
        order = np.arange(groups)
        if config.shuffle:
            np.random.default_rng([config.data_loader_seed, step, epoch]).shuffle(order)
        result += [np.flatnonzero(np.isin(batch.groups, order[at : at + size])) for at in range(0, groups, size)]
    return result


class Learner:
    def __init__(self, config: Config, roles: Roles, state: LearnerState, total_steps: int) -> None:
        self._config, self._roles, self.state, self._total_steps = config, roles, state, total_steps

    def learn(self, experience: Experience, log: StepLog) -> None:
        config, roles, batch = self._config, self._roles, experience.batch
        self._prompts = int(experience.groups.max()) + 1  # Some may have no row.
        old = _OldPolicy(*np.full((2, batch.num_actions), np.nan, np.float32))
        rewards, (ref_log_probs, values) = experience.action_scores(), self._forward_passes(batch, old, log)
        if config.algorithm.use_kl_in_reward and ref_log_probs is not None:
            rewards = rewards - self._kl_penalty(batch, old.log_probs, ref_log_probs, log)
        with log.timed("adv"):
            action_advantages, returns = self._advantages(experience, rewards, values)
        updates = [(roles.actor.pool, partial(self._train_actor, batch, action_advantages, ref_log_probs, old, log))]
        if roles.critic and values is not None:
            updates.insert(
                0, (roles.critic.pool, partial(self._update_critic, roles.critic, batch, returns, values, log))
            )
        at_once(updates)
        log.add(training_metrics.reward_metrics(experience, rewards, action_advantages, returns, values))
        log.add(policy_metrics(experience, old.log_probs, old.entropy))

    def _forward_passes(self, batch: TokenBatch, old: _OldPolicy, log: StepLog) -> tuple[Floats | None, Floats | None]:
        """The reference's log-probs and the values. The old log-probs too, if the advantages need them."""
        config, roles, results = self._config, self._roles, dict[str, Floats]()

        def score(phase: str, role: Role[Any], limits: PassLimits) -> None:
            with log.timed(phase):
                results[phase] = role.scores(batch, limits)

        def score_actor() -> None:
            self._compute_old(batch, np.arange(len(batch)), old, log)
            roles.actor.rest()

        jobs: list[tuple[Pool, Callable[[], None]]] = []
        for phase, role, limits in [
            ("ref", roles.reference, config.actor_rollout_ref.ref.pass_limits),
            ("values", roles.critic, config.critic.pass_limits),
        ]:
            jobs += [(role.pool, partial(score, phase, role, limits))] if role else []
        at_once(jobs + [(roles.actor.pool, score_actor)] * config.algorithm.use_kl_in_reward)
        return results.get("ref"), results.get("values")

    def _train_actor(
        self, batch: TokenBatch, action_advantages: Floats, ref_log_probs: Floats | None, old: _OldPolicy, log: StepLog
    ) -> None:
        updates = log.step >= self._config.trainer.critic_warmup
        if not (updates and self._rows_to_run(batch, action_advantages).any()) and np.isnan(old.log_probs).any():
            # No row needs the actor. One group's pass keeps watch on the engine all the same.
            watched = batch.groups == batch.groups[batch.action_counts.argmax()]
            self._compute_old(batch, np.flatnonzero(watched), old, log)
            self._roles.actor.rest()
        if updates:
            self._update_actor(batch, action_advantages, ref_log_probs, old, log)

    def _compute_old(self, batch: TokenBatch, rows: Ints, old: _OldPolicy, log: StepLog) -> None:
        if len(rows):
            with log.timed("old_log_prob"):
                old.record(self._roles.actor.forward(batch, rows, self._config.actor_rollout_ref.rollout.pass_limits))

    def _kl_penalty(self, batch: TokenBatch, log_probs: Floats, ref_log_probs: Floats, log: StepLog) -> Floats:
        algorithm, coefficient, acted = self._config.algorithm, self.state.kl_coefficient, batch.action_counts > 0
        kl: Floats = kl_estimate(torch.tensor(log_probs), torch.tensor(ref_log_probs), algorithm.kl_penalty).numpy()
        if acted.any():
            measured = float((batch.sum_per_row(kl)[acted] / batch.action_counts[acted]).mean())
            log.add({"actor/reward_kl_penalty": measured, "actor/reward_kl_penalty_coeff": coefficient})
            if algorithm.kl_ctrl.type == "adaptive":
                self.state.kl_coefficient = advantages.adapt_kl_coefficient(
                    coefficient, measured, algorithm.kl_ctrl.target_kl, int(acted.sum()), algorithm.kl_ctrl.horizon
                )
        return coefficient * kl

    def _advantages(self, experience: Experience, rewards: Floats, values: Floats | None) -> tuple[Floats, Floats]:
        algorithm, offsets = self._config.algorithm, experience.action_offsets
        if algorithm.adv_estimator == "gae":
            assert values is not None
            return advantages.gae(rewards, values, offsets, algorithm.gamma, algorithm.lam)
        relative = advantages.grpo(rewards, offsets, experience.groups, algorithm.norm_adv_by_std_in_grpo)
        return relative, relative

    def _update_critic(
        self, critic: TrainedRole, batch: TokenBatch, returns: Floats, values: Floats, log: StepLog
    ) -> None:
        def update(index: int, rows: Ints, weights: Floats, rate: float) -> PassResult:
            return critic.update(batch, rows, ValueObjective(weights, self._config.critic, returns, values), rate)

        with log.timed("update_critic"):
            self._optimize(critic, batch, mini_batches(batch, self._prompts, critic.config, log.step), update, log)

    def _rows_to_run(self, batch: TokenBatch, action_advantages: Floats) -> NDArray[np.bool_]:
        config = self._config.actor_rollout_ref.actor
        if config.skip_zero_advantage and not config.use_kl_loss and not config.entropy_coeff:
            return np.not_equal(batch.sum_per_row(np.abs(action_advantages)), 0)
        return batch.action_counts > 0

    def _update_actor(
        self, batch: TokenBatch, action_advantages: Floats, ref_log_probs: Floats | None, old: _OldPolicy, log: StepLog
    ) -> None:
        actor, config = self._roles.actor, self._config.actor_rollout_ref.actor
        runs = self._rows_to_run(batch, action_advantages)
        updates = mini_batches(batch, self._prompts, config, log.step)
        is_known = not np.isnan(old.log_probs).any()
        if not is_known:  # The first update computes its own rows' old log-probs, since the weights are still old.
            self._compute_old(batch, np.setdiff1d(np.flatnonzero(runs), updates[0]), old, log)

        def update(index: int, rows: Ints, weights: Floats, rate: float) -> PassResult:
            old_log_probs = old.log_probs if index or is_known else None
            objective = PolicyObjective(weights, config, action_advantages, old_log_probs, ref_log_probs)
            result = actor.update(batch, rows[runs[rows]], objective, rate)
            if old_log_probs is None:
                old.record(result)
            # Rows of zero advantage have zero loss, so the loss is known even if no row ran.
            result.metrics.setdefault("pg_loss", 0.0)
            result.metrics.setdefault("loss", 0.0)
            return result

        with log.timed("update_actor"):
            results = self._optimize(actor, batch, updates, update, log)
        log.add({"actor/zero_advantage_rows": int(np.count_nonzero(batch.action_counts) - runs.sum())})
        log.add(training_metrics.balance_metrics(batch, runs, config.ppo_epochs, results))
        if config.use_kl_loss:
            log.add({"actor/kl_coef": config.kl_loss_coef})

    def _optimize(
        self,
        role: TrainedRole,
        batch: TokenBatch,
        updates: list[Ints],
        update: Callable[[int, Ints, Floats, float], PassResult],
        log: StepLog,
    ) -> list[PassResult]:
        """Runs `update` on each mini-batch that has an action, and advances the role's schedule once."""
        name = role.shards.name
        steps_done = self.state.schedule_steps.get(name, 0)
        rate = learning_rate(role.config.optim, steps_done, self._total_steps)
        weights, results = np.zeros(batch.num_actions), []
        for index, rows in enumerate(updates):
            if (counts := batch.action_counts[rows]).any():
                weights[batch.actions_of(rows)] = np.repeat(row_weights(counts, role.config), counts)
                results.append(update(index, rows, weights, rate).summary())
        role.rest()
        applied = [result.metrics for result in results if math.isfinite(result.metrics["grad_norm"])]
        if len(applied) < len(updates):
            logger.warning(
                f"Step {log.step}: skipped {len(updates) - len(applied)} of the {name}'s {len(updates)} updates: "
                f"{len(results) - len(applied)} had a non-finite gradient, {len(updates) - len(results)} no tokens."
            )
        self.state.schedule_steps[name] = steps_done + 1
        log.add({**_means(applied), "lr": rate, "skipped_updates": len(updates) - len(applied)}, prefix=f"{name}/")
        log.add(role.peak_memory(), prefix=f"{name}/perf/")
        return results


def _means(records: Iterable[dict[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: float(np.mean(series)) for name, series in values.items()}
