"""The driver's handles on a role's shards. Each call runs on all of the pool's devices."""

import contextlib
import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import ray

from configs.roles import RoleSpec
from configs.schema import PassLimits
from workers.cluster.faults import OutOfMemory, WorkerLost, kills_for_memory
from workers.cluster.pool import Hosted, Pool
from workers.model.fast_paths import COSTLY_PASS_TOKENS
from workers.parallel.dims import ParallelDims
from workers.roles.state_write import StateWrite
from workers.tokens.arrays import Floats, Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import Column, Columns
from workers.tokens.prefix_tree import build_tree
from workers.tokens.routes import ROUTES, ExpertSizes, loads_of
from workers.training import storage
from workers.training.export import export_adapter, export_model
from workers.training.objective import Objective
from workers.training.planning import plan_padded_passes, plan_passes
from workers.training.router_losses import RouterTerm
from workers.training.router_passes import RouterTask
from workers.training.shard import ModelShard, RankReport, TrainedShard
from workers.training.snapshot import Snapshot

logger = logging.getLogger("lockstep")

Shard = TypeVar("Shard", bound=ModelShard)


@dataclass(frozen=True)
class PassResult:
    sequences: Ints  # The batch's sequences that ran, in the order of `outputs`.
    actions: Ints  # Likewise.
    outputs: Columns  # Empty if nothing ran.
    tokens_per_rank: Ints
    metrics: dict[str, float]
    loads: Ints | None = None  # Of a mixture of experts, [layers, experts]: the tokens that went to each.
    ranges: dict[str, list[float]] = field(default_factory=dict)  # By name: values that hold its least and greatest.

    def summary(self) -> "PassResult":
        """Without its numbers per action, which a step would otherwise gather from all its updates."""
        return dataclasses.replace(self, actions=np.empty(0, np.int64), outputs=Columns())


class PassTooLarge(OutOfMemory):
    """`tokens` is a device's share of the largest micro-batch that could have been split, or 0."""

    def __init__(self, message: str, role: RoleSpec, tokens: int) -> None:
        super().__init__(message)
        self.role, self.tokens = role, tokens


class Reader(Protocol):
    """A model that gives its outputs for a batch's actions, from shards or from servers."""

    spec: RoleSpec
    pool: Pool

    def read(self, batch: TokenBatch) -> Columns:
        """In the order of the actions. It leaves its devices free."""


class Role(Generic[Shard]):
    _forward: Callable[..., RankReport] = staticmethod(ModelShard.forward)
    token_cap: int | None = None  # On a micro-batch, whatever the config says. It is set after memory ran out.

    def __init__(self, spec: RoleSpec, pool: Pool, shards: Hosted[Shard], dims: ParallelDims) -> None:
        self.spec = spec
        self.pool = pool
        self.shards = shards
        self.dims = dims
        self.fast_paths = shards.call(ModelShard.fast_paths)[0]
        self.cost = shards.call(lambda shard: shard.cost)[0]
        self.expert_sizes: ExpertSizes | None = shards.call(lambda shard: shard.expert_sizes)[0]
        self.expert_layers: list[int] = shards.call(lambda shard: shard.expert_layers)[0]
        if dims.devices_per_pass > 1 or dims.expert > 1:
            logger.info("The %s runs as %s.", spec.name, dims)
        if not self.fast_paths.packing:
            paths = self.fast_paths
            logger.info("The %s takes the plain path, %s: %s.", spec.name, paths.plain_batches, paths.why_not)

    def forward(
        self, batch: TokenBatch, sequences: Ints, limits: PassLimits, records_routes: bool = False
    ) -> PassResult:
        """The network's outputs, without gradients."""
        plan, tokens_per_rank = self._plan(batch, sequences, limits)
        work = _micro_batches(self._with_own_routes(batch).only(), plan)
        with self._naming_the_budget(batch, plan):
            reports = self._on_data_ranks(self._forward, work, RouterTask(records_routes))
        return _gather(batch, plan, tokens_per_rank, reports)

    def read(self, batch: TokenBatch, limits: PassLimits | None = None) -> Columns:
        """`forward` on the whole batch as a phase of its own, in the order of the batch's actions."""
        result = self.forward(batch, np.arange(len(batch)), limits or self.spec.limits)
        self.rest()
        order = np.argsort(result.actions, kind="stable")  # It merges the runs, which are long.
        return Columns({column: entries[order] for column, entries in result.outputs.items()})

    def output(self, output: Column[Floats], batch: TokenBatch, limits: PassLimits) -> Floats:
        return self.read(batch, limits)[output] if batch.num_actions else np.empty(0, np.float32)

    def rest(self) -> None:
        self.shards.call(lambda shard: shard.rest())

    def _with_own_routes(self, batch: TokenBatch) -> TokenBatch:
        """A step's routes are the policy's. Any other role chooses its own."""
        return batch.without(ROUTES) if self.spec.routing_replay == "disabled" else batch

    @contextlib.contextmanager
    def _naming_the_budget(self, batch: TokenBatch, plan: list[list[Ints]]) -> Iterator[None]:
        kills = kills_for_memory()
        try:
            yield
        except WorkerLost as error:
            if not isinstance(error, OutOfMemory) and kills_for_memory() == kills:
                raise
            divisible = [part for part in chain.from_iterable(plan) if len(part) > 1]
            largest = max((self._packed_size(batch, part) for part in divisible), default=0) // self.dims.context
            raise PassTooLarge(str(error), self.spec, min(largest, self.token_cap or largest)) from None

    def _packed_size(self, batch: TokenBatch, sequences: Ints) -> int:
        if not self.fast_paths.packing:
            return int(len(sequences) * batch.order.lengths[sequences].max())
        return len(build_tree([batch.inputs(each) for each in sequences], self.fast_paths.sharing).tokens)

    def _on_data_ranks(self, function: Callable[..., RankReport], work: Sequence[Any], *args: Any) -> list[RankReport]:
        """`work` and the reports are by data-parallel rank."""
        stored = [ray.put(own) for own in work]
        return self.dims.whole_of(self.shards.scatter(function, self.dims.work_by_rank(stored), *args))

    def _plan(self, batch: TokenBatch, sequences: Ints, limits: PassLimits) -> tuple[list[list[Ints]], Ints]:
        paths = self.fast_paths
        caps = [limits.tokens, self.token_cap, COSTLY_PASS_TOKENS if paths.has_costly_passes else None]
        per_device = min(filter(None, caps), default=None)
        limits = dataclasses.replace(limits, tokens=per_device and per_device * self.dims.context)
        if paths.packing:
            plan = plan_passes(batch, sequences, limits, self.dims.data, paths.sharing)
        else:
            limits = limits if paths.pads_passes else dataclasses.replace(limits, sequences=1)
            plan = plan_padded_passes(batch, sequences, limits, self.dims.data)
        parts_per_rank: list[list[Ints]] = []
        tokens_per_rank = []
        for bundles in plan:
            parts_per_rank.append([np.array(bundle.sequences, np.int64) for bundle in bundles])
            tokens_per_rank.append(sum(bundle.tokens for bundle in bundles))
        return parts_per_rank, np.array(tokens_per_rank)


class AdapterOff(Role[ModelShard]):
    """The reference of an actor that trains an adapter."""

    _forward = staticmethod(ModelShard.forward_without_adapter)


class TrainedRole(Role[TrainedShard]):
    def __init__(self, spec: RoleSpec, pool: Pool, shards: Hosted[TrainedShard], dims: ParallelDims) -> None:
        super().__init__(spec, pool, shards, dims)
        assert spec.update
        self.config = spec.update

    def update(
        self,
        batch: TokenBatch,
        sequences: Ints,
        objective: Objective,
        learning_rate: float,
        records_routes: bool = False,
    ) -> PassResult:
        """One optimizer step on a mini-batch. Only `sequences` run, but all of it counts in the divisor."""
        batch = self._with_own_routes(batch)
        terms = objective.router_terms
        loads = self._loads_ahead(batch) if any(term.reads_loads for term in terms) else None
        task = RouterTask(records_routes, terms, int(batch.order.lengths.sum()), loads)
        plan, tokens_per_rank = self._plan(batch, sequences, self.config.pass_limits)
        work = _micro_batches(objective.prepare(batch), plan)
        with self._naming_the_budget(batch, plan):
            reports = self._on_data_ranks(TrainedShard.update, work, objective, learning_rate, task)
        result = _gather(batch, plan, tokens_per_rank, reports)
        result.metrics["grad_norm"] = reports[0].grad_norm
        self._add_router_losses(result.metrics, terms, reports)
        return result

    def _loads_ahead(self, batch: TokenBatch) -> Ints | None:
        """Those that an update will have. They take a pass of their own, unless every route is replayed."""
        if self.expert_sizes and ROUTES in batch.columns:
            loads = loads_of(batch, self.expert_sizes)
            if (loads[self.expert_layers].sum(axis=1) == self.expert_sizes.chosen * batch.order.lengths.sum()).all():
                return loads
        return self.forward(batch, np.arange(len(batch)), self.config.pass_limits).loads

    def _add_router_losses(
        self, metrics: dict[str, float], terms: Sequence[RouterTerm], reports: list[RankReport]
    ) -> None:
        for term in terms:
            total = sum(report.routers.losses[term.name] for report in reports if report.routers)
            metrics[term.name] = total / len(self.expert_layers)
            metrics["loss"] += term.coefficient * total

    def peak_memory(self) -> dict[str, float]:
        peaks = self.shards.call(TrainedShard.peak_memory)
        return {name: max(rank[name] for rank in peaks) for name in peaks[0]}

    def export(self, folder: Path, with_weights: bool) -> None:
        self.shards.call(export_model, folder / "huggingface", with_weights)
        self.shards.call(export_adapter, folder / "lora_adapter")
        self.rest()

    def start_writing(self, folder: Path) -> StateWrite:
        """The state that a resume reads, as it is now. It leaves the role awake."""
        contents = self.config.checkpoint.save_contents
        on_node = self.pool.shape.devices_per_node
        name = f"{self.spec.name}'s snapshot"
        snapshots = self.pool.host(name, Snapshot, self.shards.resident, folder, contents, on_node)
        is_a_copy = all(snapshots.call(lambda snapshot: snapshot.is_a_copy))
        return StateWrite(self.spec.name, snapshots.start_aside(Snapshot.write), is_a_copy)

    def load(self, folder: Path, contents: Collection[str]) -> None:
        self.shards.call(storage.load_state, folder, contents)
        self.rest()


def _micro_batches(batch: TokenBatch, plan: list[list[Ints]]) -> list[list[TokenBatch]]:
    by_rank = []
    for parts in plan:
        by_rank.append([batch.select(part) for part in parts])
    return by_rank


def _gather(batch: TokenBatch, plan: list[list[Ints]], tokens_per_rank: Ints, reports: list[RankReport]) -> PassResult:
    sequences = np.concatenate([np.empty(0, np.int64), *itertools.chain.from_iterable(plan)])
    actions = batch.actions_of(sequences)
    metrics = {}
    for name in reports[0].weighted_sums:
        metrics[name] = sum(report.weighted_sums[name] for report in reports)
    # A rank without actions does not run a user's loss, and so lacks its diagnostics.
    for name in dict.fromkeys(itertools.chain.from_iterable(report.plain_sums for report in reports)):
        metrics[name] = sum(report.plain_sums.get(name, 0.0) for report in reports) / len(actions)
    ranges: dict[str, list[float]] = defaultdict(list)
    for name, ends in chain.from_iterable(report.ranges.items() for report in reports):
        ranges[name] += ends
    outputs = Columns.joined([report.outputs for report in reports])
    routers = [report.routers for report in reports if report.routers]
    routes = [each.routes for each in routers if each.routes is not None]
    if routes:
        outputs = Columns({**outputs, ROUTES: np.concatenate(routes)})
    loads = np.sum([each.loads for each in routers], axis=0) if routers else None
    return PassResult(sequences, actions, outputs, tokens_per_rank, metrics, loads, ranges)
