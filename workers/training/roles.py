"""The driver's handles on the actor, the reference and the critic. Each call runs on all of the pool's devices."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import ray

from configs.schema import ActorConfig, CriticConfig, Layout, PassLimits
from workers.arrays import Floats, Ints
from workers.batch import TokenBatch
from workers.cluster.faults import OutOfMemory, WorkerLost, kills_for_memory
from workers.cluster.pool import Hosted, Pool
from workers.prefix_tree import build_tree
from workers.training import storage
from workers.training.export import export_adapter, export_model
from workers.training.losses import Objective
from workers.training.planning import plan_passes
from workers.training.shard import ModelShard, RankReport, TrainedShard

logger = logging.getLogger("lockstep")

Shard = TypeVar("Shard", bound=ModelShard)


@dataclass(frozen=True)
class PassResult:
    actions: Ints  # The batch's actions that ran, in the order of `scores` and `entropy`.
    scores: Floats
    entropy: Floats | None
    tokens_per_rank: Ints
    metrics: dict[str, float]

    def summary(self) -> "PassResult":
        """Without its numbers per action, which a step would otherwise gather from all its updates."""
        return PassResult(np.empty(0, np.int64), np.empty(0), None, self.tokens_per_rank, self.metrics)


class PassTooLarge(OutOfMemory):
    """`tokens` is the size of the largest micro-batch that could have been split, or 0."""

    def __init__(self, message: str, role: str, tokens: int) -> None:
        super().__init__(message)
        self.role, self.tokens = role, tokens


class Role(Generic[Shard]):
    _forward: Callable[..., RankReport] = staticmethod(ModelShard.forward)
    token_cap: int | None = None  # On a micro-batch, whatever the config says. It is set after memory ran out.

    def __init__(self, pool: Pool, shards: Hosted[Shard], layout: Layout) -> None:
        self.pool, self.shards, self._layout = pool, shards, layout
        self._data_size = pool.size // (layout.tensor * layout.pipeline)
        if layout[:2] != (1, 1):
            logger.info("The %s runs as TP %d x PP %d x DP %d.", shards.name, *layout[:2], self._data_size)
        self.fast_paths = shards.call(ModelShard.fast_paths)[0]
        self.packs = self.fast_paths.packing
        self.cost = shards.call(lambda shard: shard.cost)[0]
        self._shares = self.fast_paths.sharing
        if not self.packs:
            why_not = self.fast_paths.why_not
            logger.info("The %s takes the plain path, one sequence at a time: %s.", shards.name, why_not)

    def forward(self, batch: TokenBatch, rows: Ints, limits: PassLimits) -> PassResult:
        """Log-probs or values, without gradients."""
        plan, tokens_per_rank = self._plan(batch, rows, limits)
        with self._naming_the_budget(batch, plan):
            reports = self._on_data_ranks(self._forward, [[batch.select(part) for part in rank] for rank in plan])
        return _gather(batch, plan, tokens_per_rank, reports)

    def scores(self, batch: TokenBatch, limits: PassLimits) -> Floats:
        """`forward` on the whole batch as a phase of its own, in the order of the batch's actions."""
        result = self.forward(batch, np.arange(len(batch)), limits)
        self.rest()
        scores = np.empty(batch.num_actions, np.float32)
        scores[result.actions] = result.scores
        return scores

    def rest(self) -> None:
        self.shards.call(lambda shard: shard.rest())

    @contextlib.contextmanager
    def _naming_the_budget(self, batch: TokenBatch, plan: list[list[Ints]]) -> Iterator[None]:
        kills = kills_for_memory()
        try:
            yield
        except WorkerLost as error:
            if not isinstance(error, OutOfMemory) and kills_for_memory() == kills:
                raise
            parts = [part for rank in plan for part in rank if len(part) > 1]
            largest = max(
                (len(build_tree([batch.inputs(row) for row in part], self._shares).tokens) for part in parts), default=0
            )
            raise PassTooLarge(str(error), self.shards.name, min(largest, self.token_cap or largest)) from None

    def _on_data_ranks(self, function: Callable[..., RankReport], work: Sequence[Any], *args: Any) -> list[RankReport]:
        """All ranks of one data-parallel copy get its work. The first of its last stage reports."""
        tensor = self._layout.tensor
        stored = [ray.put(own) for own in work]
        reports = self.shards.scatter(
            function, [stored[rank // tensor % len(work)] for rank in range(self.pool.size)], *args
        )
        return reports[-len(work) * tensor :: tensor]

    def _plan(self, batch: TokenBatch, rows: Ints, limits: PassLimits) -> tuple[list[list[Ints]], Ints]:
        limits = limits if self.packs else dataclasses.replace(limits, rows=1)
        if self.token_cap:
            limits = dataclasses.replace(limits, tokens=min(limits.tokens or self.token_cap, self.token_cap))
        plan = plan_passes(batch, rows, limits, self._data_size, self._shares)
        tokens_per_rank = np.array([sum(bundle.tokens for bundle in rank) for rank in plan])
        return [[np.array(bundle.rows, np.int64) for bundle in rank] for rank in plan], tokens_per_rank


class AdapterOff(Role[ModelShard]):
    """The reference of an actor that trains an adapter."""

    _forward = staticmethod(ModelShard.forward_without_adapter)


class TrainedRole(Role[TrainedShard]):
    def __init__(self, pool: Pool, shards: Hosted[TrainedShard], config: ActorConfig | CriticConfig) -> None:
        super().__init__(pool, shards, config.layout)
        self.config = config

    def update(self, batch: TokenBatch, rows: Ints, objective: Objective, learning_rate: float) -> PassResult:
        """One optimizer step on these rows. The objective's arrays cover the whole batch."""
        plan, tokens_per_rank = self._plan(batch, rows, self.config.pass_limits)
        work = [[(batch.select(part), objective.select(batch.actions_of(part))) for part in rank] for rank in plan]
        with self._naming_the_budget(batch, plan):
            reports = self._on_data_ranks(TrainedShard.update, work, learning_rate)
        result = _gather(batch, plan, tokens_per_rank, reports)
        result.metrics["grad_norm"] = reports[0].grad_norm
        return result

    def peak_memory(self) -> dict[str, float]:
        peaks = self.shards.call(TrainedShard.peak_memory)
        return {name: max(rank[name] for rank in peaks) for name in peaks[0]}

    def save(self, folder: Path, export_weights: bool) -> dict[Path, str]:
        """Returns the fingerprints of the files that a resume reads."""
        written = self.shards.call(storage.save_state, folder, self.config.checkpoint.save_contents)
        self.shards.call(export_model, folder / "huggingface", export_weights)
        self.shards.call(export_adapter, folder / "lora_adapter")
        self.rest()
        return {path: fingerprint for rank in written for path, fingerprint in rank.items()}

    def load(self, folder: Path, contents: Collection[str]) -> None:
        self.shards.call(storage.load_state, folder, contents)
        self.rest()


def _gather(batch: TokenBatch, plan: list[list[Ints]], tokens_per_rank: Ints, reports: list[RankReport]) -> PassResult:
    actions = batch.actions_of(np.concatenate([np.empty(0, np.int64), *(part for rank in plan for part in rank)]))
    entropies = [report.entropy for report in reports if report.entropy is not None]
    metrics = {name: sum(report.weighted_sums[name] for report in reports) for name in reports[0].weighted_sums}
    for name in {name: None for report in reports for name in report.plain_sums}:
        metrics[name] = sum(report.plain_sums.get(name, 0.0) for report in reports) / len(actions)
    scores = np.concatenate([report.scores for report in reports])
    return PassResult(actions, scores, np.concatenate(entropies) if entropies else None, tokens_per_rank, metrics)
