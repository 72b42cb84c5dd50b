"""Estimates one device's peak memory in each phase of a step, with every response at its limit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from configs.replicas import PoolShape
from configs.roles import RoleSpec, roles_of
from configs.schema import Config
from trainer.preflight.footprints import EngineFootprint, Responses, ShardFootprint
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.shapes import ModelShape
from trainer.preflight.traffic import Passes

# Before any tensor: the interpreter with torch and Ray, or CUDA's context with NCCL's buffers.
_IDLE = {"cpu": 0.6 * GIB, "cuda": 1.5 * GIB}

PhaseKind = Literal["loading", "sync", "generation", "scoring", "pass"]
_Footprint = ShardFootprint | EngineFootprint


@dataclass(frozen=True)
class Workload:
    shapes: Mapping[str, ModelShape]  # By the name of each role that has weights of its own.
    mean_prompt: float
    longest_prompt: int
    context: int
    mean_image_tokens: float = 0  # Of a prompt.


@dataclass(frozen=True)
class Phase:
    name: str
    kind: PhaseKind
    role: RoleSpec  # Whose model works in it.
    pool: PoolShape
    bytes: float
    passes: Passes | None = None  # Of an update, or of a frozen role.
    on_host: float = 0  # The bytes of one device's offloaded activations.
    streamed: float = 0  # The bytes of its optimizer's moments that stay on the host.
    margin: float = 0  # What an update takes beyond `bytes` if a pass is as large as its limits allow.

    @property
    def cost(self) -> float:
        """Of its traffic."""
        return self.passes.traffic.cost if self.passes else 0


def estimate(config: Config, workload: Workload, hardware: Hardware, roles: Sequence[RoleSpec] = ()) -> list[Phase]:
    """`roles` take the place of the config's."""
    return list(_Step(config, workload, hardware, roles or roles_of(config)).phases())


def snapshots(config: Config, workload: Workload, hardware: Hardware) -> dict[PoolShape, float]:
    """By pool: the bytes of a node's host memory that hold a checkpoint while it is written."""
    sizes: dict[PoolShape, float] = {}
    for role in roles_of(config):
        if role.trains and config.trainer.saves:
            shard = ShardFootprint(role, workload.shapes[role.name], hardware, True, workload.context)
            sizes[shard.pool] = sizes.get(shard.pool, 0) + shard.snapshot * shard.pool.devices_per_node
    return sizes


class _Step:
    def __init__(self, config: Config, workload: Workload, hardware: Hardware, roles: Sequence[RoleSpec]) -> None:
        self._config = config
        self._workload = workload
        self._idle = _IDLE[hardware.device_type]
        self._roles = roles
        rollout = config.actor_rollout_ref.rollout
        generated = 0 if config.trainer.supervised else rollout.response_length  # A whole dialogue counts as a prompt.
        self._longest = min(workload.longest_prompt + generated, workload.context)
        self._shards: dict[str, ShardFootprint] = {}
        self._engines: dict[str, EngineFootprint] = {}
        for role in self._roles:
            if role.held_by == "shards":
                updates = role.trains and not config.trainer.val_only
                shape = workload.shapes[role.name]
                self._shards[role.name] = ShardFootprint(role, shape, hardware, updates, self._longest)
            if role.engine:
                self._engines[role.name] = EngineFootprint(role, role.engine, workload.shapes[role.name], hardware)
        response = min(generated, workload.context - workload.mean_prompt)
        self._batch = Responses(
            config.data.train_batch_size, rollout.n, workload.mean_prompt, response, workload.mean_image_tokens
        )

    def phases(self) -> Iterator[Phase]:
        actor = self._shards["actor"]
        yield Phase("loading", "loading", actor.role, actor.pool, self._idle + actor.loading)
        if engine := self._engines.get("actor"):
            yield from self._weight_sync(actor, engine)
            yield self._generation(engine)
        yield from (self._scoring(role) for role in self._roles if role.held_by == "engine")
        if self._config.trainer.val_only:
            return
        yield from (self._frozen_pass(role) for role in self._roles if role.held_by != "engine" and not role.trains)
        # The actor's update is the last.
        yield from (self._update(role) for role in reversed(self._roles) if role.trains)

    def _weight_sync(self, actor: ShardFootprint, engine: EngineFootprint) -> Iterator[Phase]:
        role = actor.role
        if engine.pool == actor.pool:
            yield self._phase("weight sync", "sync", role, engine, actor.parked + engine.sending + engine.receiving)
        else:
            yield self._phase("weight sync (sending)", "sync", role, actor, actor.awake + engine.sending)
            yield self._phase("weight sync (receiving)", "sync", role, engine, engine.receiving)

    def _generation(self, engine: EngineFootprint) -> Phase:
        batch = self._batch
        if self._config.trainer.val_only:
            batch = batch._replace(prompts=self._config.data.val_batch_size or math.inf)
        working = engine.working(batch, self._workload.longest_prompt)
        return self._phase("generation", "generation", engine.role, engine, working)

    def _scoring(self, role: RoleSpec) -> Phase:
        engine = self._engines[role.name]
        generated = 1 if role.name in self._config.distillation.teachers else engine.config.response_length
        inputs = Responses(self._batch.prompts * self._batch.samples, 1, self._longest, generated)
        return self._phase(f"scoring ({role.name})", "scoring", role, engine, engine.working(inputs, self._longest))

    def _frozen_pass(self, role: RoleSpec) -> Phase:
        shard = self._shards["actor" if role.held_by == "actor" else role.name]
        passes = replace(shard.passes(self._batch, role.limits), role=role)
        phase = self._phase(f"{role.name} pass", "pass", role, shard, shard.forward(passes.tokens))
        return replace(phase, passes=passes)

    def _update(self, role: RoleSpec) -> Phase:
        assert role.update
        shard = self._shards[role.name]
        mini_batch = self._batch._replace(prompts=min(self._batch.prompts, role.update.ppo_mini_batch_size))
        passes = shard.passes(mini_batch, role.limits)
        in_tower = shard.tower(passes.tokens * mini_batch.image_share)
        working = shard.update(passes.tokens, passes.count)
        phase = self._phase(f"{role.name} update", "pass", role, shard, working + in_tower)
        # Prompts that are longer than the mean may need another pass.
        margin = shard.update(shard.fullest_pass(mini_batch, role.limits), passes.count + 1) - working
        on_host = shard.offloaded_activations(passes.tokens)
        return replace(phase, passes=passes, on_host=on_host, streamed=shard.streamed_moments, margin=max(margin, 0))

    def _phase(self, name: str, kind: PhaseKind, role: RoleSpec, worker: _Footprint, working: float) -> Phase:
        """All else on the worker's pool is at rest."""
        residents: list[_Footprint] = [*self._shards.values(), *self._engines.values()]
        resting = sum(each.at_rest for each in residents if each is not worker and each.pool == worker.pool)
        return Phase(name, kind, role, worker.pool, self._idle + resting + working)
