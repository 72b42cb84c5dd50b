"""The actor's part of one step: its old log-probs, rollout correction and its updates."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from configs.schema import ActorRolloutRefConfig, AlgorithmConfig, PolicyLossConfig
from trainer.learning.experience import Experience
from trainer.learning.figures import balance_metrics
from trainer.learning.mismatch import correct
from trainer.learning.optimizing import action_weights, means, mini_batches, optimize
from trainer.learning.policy_metrics import policy_metrics
from trainer.step_log import Metrics, StepLog
from workers.arrays import Floats, Ints
from workers.batch import TokenBatch
from workers.training.losses import PolicyObjective
from workers.training.policy_losses import LOSSES, PER_SEQUENCE
from workers.training.roles import PassResult, TrainedRole


class ActorStep:
    """`batch` loses its rejected actions in `reject`. From then on, arrays that are passed in have none either."""

    def __init__(
        self,
        algorithm: AlgorithmConfig,
        policy: ActorRolloutRefConfig,
        actor: TrainedRole,
        experience: Experience,
        log: StepLog,
    ) -> None:
        self._actor, self._experience, self._log = actor, experience, log
        self._config = policy.actor
        self._correction = algorithm.rollout_correction
        self._limits = policy.rollout.pass_limits
        correction = self._correction
        if correction.is_on:
            experience.require_rollout_log_probs("algorithm.rollout_correction")
        if correction.bypass_mode and correction.loss_type == "reinforce":
            self._config = dataclasses.replace(self._config, policy_loss=PolicyLossConfig("gpg"))
        # Rejection changes the divisor, and normalisation the weights, so a training pass cannot find them itself.
        self._corrects_ahead = bool(
            correction.rollout_rs or (correction.weighs and correction.rollout_is_batch_normalize)
        )
        self.needs_old_first = not correction.bypass_mode and (algorithm.use_kl_in_reward or self._corrects_ahead)
        self.batch = experience.batch
        self._engine = experience.rollout_log_probs
        # The actor's own, before this step's updates. NaN until a pass has computed them.
        self._own, self._entropy = np.full((2, self.batch.num_actions), np.nan, np.float32)
        self._weights: Floats | None = None
        self._has_updated, self._is_logged = False, False
        self._bypass_metrics: list[Metrics] = []
        self.updated_rows: Ints = np.empty(0, np.int64)
        self.packed_tokens = 0.0  # In one epoch of its updates.

    @property
    def old_log_probs(self) -> Floats:
        return self._engine if self._correction.bypass_mode else self._own

    def compute_all_old(self) -> None:
        self._compute_old(np.arange(len(self.batch)))
        self._actor.rest()

    def reject(self) -> NDArray[np.bool_] | None:
        """The actions that stay, or None for all. A bypass rejects later, by the policy of each update."""
        if self._correction.bypass_mode or not self._corrects_ahead:
            return None
        self.log_mismatch()
        correction = correct(self._own - self._engine, self.batch.action_counts, self._correction)
        keep = correction.keep
        self.batch = self.batch.keeping(keep)
        self._own = self._own[keep]
        self._engine = self._engine[keep]
        self._weights = correction.weights[keep]
        return keep

    def watch(self) -> None:
        """When no row needs the actor, one group's pass keeps watch on the engine all the same."""
        if np.isnan(self._own).any():
            batch = self.batch
            self._compute_old(np.flatnonzero(batch.groups == batch.groups[batch.action_counts.argmax()]))
            self._actor.rest()

    def update(self, advantages: Floats, ref_log_probs: Floats | None, rate: float) -> None:
        batch, config, log = self.batch, self._config, self._log
        runs = self._rows_to_run(advantages)
        self.updated_rows = np.flatnonzero(runs)
        if not runs.any():
            self.watch()
        updates = mini_batches(batch, self._experience.prompts, config, log.step)
        if not self._correction.bypass_mode and not self.needs_old_first:
            # The first update computes its own rows' old log-probs, since the weights are still old.
            first = next((rows for rows in updates if batch.action_counts[rows].any()), updates[0])
            self._compute_old(np.setdiff1d(np.flatnonzero(runs), first))

        def update(rows: Ints) -> PassResult | None:
            actions = batch.actions_of(rows)
            ref = None if ref_log_probs is None else ref_log_probs[actions]
            return self._update(batch.select(rows), actions, runs[rows], advantages[actions], ref, rate)

        with log.timed("update_actor"):
            results = optimize(self._actor, updates, update, rate, log)
        self.packed_tokens = sum(result.tokens_per_rank.sum() for result in results) / config.ppo_epochs
        log.add({"actor/zero_advantage_rows": int(np.count_nonzero(batch.action_counts) - runs.sum())})
        log.add(balance_metrics(batch, runs, config.ppo_epochs, results))
        if config.use_kl_loss:
            log.add({"actor/kl_coef": config.kl_loss_coef})

    def log_mismatch(self) -> None:
        """Over the actions that the actor ran, before any was rejected."""
        if self._is_logged:
            return
        self._is_logged, batch = True, self.batch
        self._log.add(policy_metrics(self._experience, self._own, self._entropy))
        if self._correction.is_on:
            ran = ~np.isnan(self._own)
            counts = batch.sum_per_row(ran.astype(np.float32)).astype(np.int64)
            before = correct((self._own - self._engine)[ran], counts, self._correction).metrics
            self._log.add(means(self._bypass_metrics) or before)

    def _update(
        self,
        batch: TokenBatch,
        actions: Ints,
        runs: NDArray[np.bool_],
        advantages: Floats,
        ref_log_probs: Floats | None,
        rate: float,
    ) -> PassResult | None:
        """One mini-batch. `actions` are the places of its actions in the step's arrays."""
        config = self._config
        correction = self._correction
        engine = self._engine[actions]
        importance = None if self._weights is None else self._weights[actions]
        if correction.bypass_mode and self._corrects_ahead and batch.num_actions:
            keep, importance = self._correct_by_current_policy(batch, actions)
            batch = batch.keeping(keep)
            actions = actions[keep]
            advantages = advantages[keep]
            engine = engine[keep]
            ref_log_probs = None if ref_log_probs is None else ref_log_probs[keep]
        if not batch.num_actions:
            return None
        is_old = not (self._has_updated or self.needs_old_first)  # This pass gives the log-probs before the step.
        old = None if is_old and not correction.bypass_mode else self.old_log_probs[actions]
        weighs_in_pass = correction.weighs and importance is None and (is_old or correction.bypass_mode)
        if correction.weighs and importance is None and not weighs_in_pass:
            importance = correct(self._own[actions] - engine, batch.action_counts, correction).weights
        weights = action_weights(batch, config)
        scale = importance if correction.weighs and importance is not None else np.ones(len(actions))
        if config.policy_loss.loss_mode in PER_SEQUENCE:
            scale = scale * action_weights(batch, config, "seq-mean-token-mean") / weights
        rows = np.repeat(np.arange(len(batch)), batch.action_counts)
        in_pass = (correction, engine) if weighs_in_pass else (None, None)
        objective = PolicyObjective(weights, config, advantages, old, ref_log_probs, rows, scale, *in_pass)
        result = self._actor.update(batch, np.flatnonzero(runs), objective, rate)
        if is_old:
            self._record(result, actions)
        self._has_updated = True
        # Rows of zero advantage have zero loss, so the loss is known even if no row ran.
        result.metrics.setdefault("pg_loss", 0.0)
        result.metrics.setdefault("loss", 0.0)
        return result

    def _correct_by_current_policy(self, batch: TokenBatch, actions: Ints) -> tuple[NDArray[np.bool_], Floats]:
        result = self._actor.forward(batch, np.arange(len(batch)), self._limits)
        current = np.empty(len(actions))
        current[result.actions] = result.scores
        if not self._has_updated:
            self._record(result, actions)
        correction = correct(current - self._engine[actions], batch.action_counts, self._correction)
        self._bypass_metrics.append(correction.metrics)
        return correction.keep, correction.weights[correction.keep]

    def _rows_to_run(self, advantages: Floats) -> NDArray[np.bool_]:
        config = self._config
        is_built_in = config.policy_loss.loss_mode in LOSSES
        if config.skip_zero_advantage and is_built_in and not config.use_kl_loss and not config.entropy_coeff:
            return np.not_equal(self.batch.sum_per_row(np.abs(advantages)), 0)
        return self.batch.action_counts > 0

    def _compute_old(self, rows: Ints) -> None:
        if len(rows):
            with self._log.timed("old_log_prob"):
                self._record(self._actor.forward(self.batch, rows, self._limits))

    def _record(self, result: PassResult, actions: Ints | None = None) -> None:
        places = result.actions if actions is None else actions[result.actions]
        self._own[places] = result.scores
        if result.entropy is not None:
            self._entropy[places] = result.entropy
