"""The actor's part of one step: its log-probs before the step, and its updates."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from trainer.learning.figures import balance_metrics
from trainer.learning.mismatch import correct
from trainer.learning.optimizing import means, optimize
from trainer.learning.plan import UpdatePlan
from trainer.learning.policy_metrics import policy_metrics
from trainer.learning.router_metrics import replay_metrics
from trainer.step_log import Metrics, StepLog
from workers.roles.handles import PassResult, TrainedRole
from workers.tokens.arrays import Bools, Floats, Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import (
    ADVANTAGES,
    ENTROPY,
    IMPORTANCE_WEIGHTS,
    LOG_PROBS,
    OLD_ENTROPY,
    OLD_LOG_PROBS,
    ROLLOUT_LOG_PROBS,
    Column,
)
from workers.tokens.routes import ROUTES, with_agreed_routes

# The actor's outputs before this step's updates. They are NaN until a pass fills them in.
START_LOG_PROBS: Column[Floats] = Column("start_log_probs")
START_ENTROPY: Column[Floats] = Column("start_entropy")
# In a mini-batch: where each action and each sequence is in the step's batch.
_PLACES: Column[Ints] = Column("places")
_SEQUENCES: Column[Ints] = Column("sequences", per_sequence=True)


def with_start_columns(batch: TokenBatch) -> TokenBatch:
    log_probs, entropy = np.full((2, batch.num_actions), np.nan, np.float32)
    return batch.with_columns({START_LOG_PROBS: log_probs, START_ENTROPY: entropy})


def start_gaps(batch: TokenBatch) -> Floats:
    """The actor's log-probs minus the engine's."""
    return batch.columns[START_LOG_PROBS] - batch.columns[ROLLOUT_LOG_PROBS]


class ActorStep:
    """A `batch` is the step's, with its start columns."""

    def __init__(self, plan: UpdatePlan, actor: TrainedRole, log: StepLog) -> None:
        self._plan = plan
        self._actor = actor
        self._log = log
        self._has_updated = False
        self._bypass_metrics: list[Metrics] = []
        self.updated_sequences: Ints = np.empty(0, np.int64)
        self.packed_tokens = 0.0  # In one epoch of its updates.

    def with_routes(self, batch: TokenBatch) -> TokenBatch:
        """Those to replay: the engine's, or blank ones that are filled along with the start columns."""
        actor = self._actor
        if actor.spec.routing_replay == "disabled" or not actor.expert_sizes:
            return batch
        if ROUTES in batch.columns:
            batch = with_agreed_routes(batch)
        else:
            batch = batch.with_columns({ROUTES: actor.expert_sizes.blank_routes(len(batch.tokens))})
        if not self._plan.records_routes:
            self._log.add(replay_metrics(batch, actor.expert_layers))
        return batch

    def old_log_probs(self, batch: TokenBatch) -> Floats:
        return batch.columns[ROLLOUT_LOG_PROBS if self._plan.correction.bypass_mode else START_LOG_PROBS]

    def with_old_outputs(self, batch: TokenBatch) -> TokenBatch:
        """With the start columns under the names that estimators and losses read. A pass must have filled them."""
        return batch.with_columns({OLD_LOG_PROBS: self.old_log_probs(batch), OLD_ENTROPY: batch.columns[START_ENTROPY]})

    def compute_start(self, batch: TokenBatch) -> None:
        """Fills the start columns, as a phase of its own."""
        self._fill_start(batch, np.arange(len(batch)))
        self._actor.rest()

    def watch(self, batch: TokenBatch) -> None:
        """When no sequence needs the actor, one group's pass keeps watch on the engine all the same."""
        if np.isnan(batch.columns[START_LOG_PROBS]).any():
            group = batch.groups[batch.action_counts.argmax()]
            self._fill_start(batch, np.flatnonzero(batch.groups == group))
            self._actor.rest()

    def update(self, batch: TokenBatch, mini_batches: Sequence[Ints], rate: float) -> None:
        """One optimizer step for each mini-batch's sequences."""
        needs_pass = self._needs_pass(batch)
        self.updated_sequences = np.flatnonzero(needs_pass)
        if not needs_pass.any():
            self.watch(batch)
        if self._plan.start_from == "first update":
            with_actions = (sequences for sequences in mini_batches if batch.action_counts[sequences].any())
            first = next(with_actions, mini_batches[0])
            self._fill_start(batch, np.setdiff1d(self.updated_sequences, first))

        with self._log.timed("update_actor"):
            update = partial(self._update, batch, needs_pass, rate)
            results = optimize(self._actor, mini_batches, update, rate, self._log)

        epochs = self._plan.actor_objective.config.ppo_epochs
        self.packed_tokens = sum(result.tokens_per_rank.sum() for result in results) / epochs
        if self._plan.goal.rewards:
            skipped = int(np.count_nonzero(batch.action_counts) - needs_pass.sum())
            self._log.add({"actor/zero_advantage_rows": skipped})
        self._log.add(balance_metrics(batch, needs_pass, epochs, results))

    def mismatch_metrics(self, batch: TokenBatch) -> Metrics:
        """Over the actions that the actor ran. `batch` is the one before any rejection."""
        log_probs = batch.columns[START_LOG_PROBS]
        metrics = policy_metrics(batch, log_probs, batch.columns[START_ENTROPY])
        if not self._plan.correction.is_on:
            return metrics
        if any(self._bypass_metrics):
            return metrics | means(self._bypass_metrics)
        ran = ~np.isnan(log_probs)
        counts = batch.sum_per_sequence(ran.astype(np.float32)).astype(np.int64)
        return metrics | correct(start_gaps(batch)[ran], counts, self._plan.correction).metrics

    def _needs_pass(self, batch: TokenBatch) -> Bools:
        """Per sequence. One that is skipped still counts in the divisor."""
        if self._plan.skips_zero_advantage:
            return np.not_equal(batch.sum_per_sequence(np.abs(batch.columns[ADVANTAGES])), 0)
        return batch.action_counts > 0

    def _update(self, batch: TokenBatch, needs_pass: Bools, rate: float, sequences: Ints) -> PassResult | None:
        """One optimizer step. None if the mini-batch has no action."""
        plan = self._plan
        mini_batch = self._mini_batch(batch, sequences)
        if plan.corrects_ahead == "each update" and mini_batch.num_actions:
            mini_batch = self._corrected_by_current_policy(batch, mini_batch)
        if not mini_batch.num_actions:
            return None

        # While the weights are old, the training pass gives the start log-probs for nothing.
        pass_gives_start = not self._has_updated and plan.start_from != "own pass"
        if not pass_gives_start:
            mini_batch = self._with_what_follows_from_start(mini_batch)
        elif plan.correction.bypass_mode:
            mini_batch = mini_batch.with_columns({OLD_LOG_PROBS: self.old_log_probs(mini_batch)})

        running = np.flatnonzero(needs_pass[sequences])
        records_routes = pass_gives_start and plan.records_routes
        result = self._actor.update(mini_batch, running, plan.actor_objective, rate, records_routes)
        self._has_updated = True
        if pass_gives_start:
            _record_start_of_part(batch, mini_batch, result)
        if plan.skips_zero_advantage:  # Those sequences have zero loss, so the loss is known even if none ran.
            result.metrics.setdefault("pg_loss", 0.0)
            result.metrics.setdefault("loss", 0.0)
        return result

    def _mini_batch(self, batch: TokenBatch, sequences: Ints) -> TokenBatch:
        wanted = [*self._plan.actor_objective.columns, START_LOG_PROBS, START_ENTROPY, ROLLOUT_LOG_PROBS]
        places = {_PLACES: batch.actions_of(sequences), _SEQUENCES: sequences}
        return batch.only(wanted).select(sequences).with_columns(places)

    def _with_what_follows_from_start(self, mini_batch: TokenBatch) -> TokenBatch:
        """The old outputs, and the importance weights unless they were found ahead or follow the current policy."""
        plan = self._plan
        if plan.correction.weighs and plan.corrects_ahead == "nothing" and not plan.correction.bypass_mode:
            correction = correct(start_gaps(mini_batch), mini_batch.action_counts, plan.correction)
            mini_batch = mini_batch.with_columns({IMPORTANCE_WEIGHTS: correction.weights})
        return self.with_old_outputs(mini_batch)

    def _corrected_by_current_policy(self, batch: TokenBatch, mini_batch: TokenBatch) -> TokenBatch:
        records_routes = self._plan.records_routes and not self._has_updated
        result = self._actor.forward(mini_batch, np.arange(len(mini_batch)), self._plan.log_prob_limits, records_routes)
        if not self._has_updated:
            _record_start_of_part(batch, mini_batch, result)
        current = np.empty(mini_batch.num_actions)
        current[result.actions] = result.outputs[LOG_PROBS]
        gaps = current - mini_batch.columns[ROLLOUT_LOG_PROBS]
        correction = correct(gaps, mini_batch.action_counts, self._plan.correction)
        self._bypass_metrics.append(correction.metrics)
        return correction.applied_to(mini_batch)

    def _fill_start(self, batch: TokenBatch, sequences: Ints) -> None:
        if len(sequences):
            with self._log.timed("old_log_prob"):
                result = self._actor.forward(batch, sequences, self._plan.log_prob_limits, self._plan.records_routes)
                _record_start(batch, result.sequences, result.actions, result)


def _record_start_of_part(batch: TokenBatch, mini_batch: TokenBatch, result: PassResult) -> None:
    sequences = mini_batch.columns[_SEQUENCES][result.sequences]
    _record_start(batch, sequences, mini_batch.columns[_PLACES][result.actions], result)


def _record_start(batch: TokenBatch, sequences: Ints, places: Ints, result: PassResult) -> None:
    if ROUTES in result.outputs:
        tokens = batch.tokens_of(sequences)
        known = batch.columns[ROUTES][tokens]
        batch.columns[ROUTES][tokens] = np.where(known < 0, result.outputs[ROUTES], known)
    if len(places):
        batch.columns[START_LOG_PROBS][places] = result.outputs[LOG_PROBS]
        batch.columns[START_ENTROPY][places] = result.outputs[ENTROPY]
