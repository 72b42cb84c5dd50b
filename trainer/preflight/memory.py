"""Estimates one device's peak memory in each phase of a step, with every response at its limit."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from configs.components import served_models
from configs.replicas import PoolShape
from configs.schema import (
    Config,
    FrozenShardingConfig,
    Layout,
    ModelConfig,
    PassLimits,
    RolloutConfig,
    ShardingConfig,
    UpdateConfig,
)
from configs.sections import ACTOR, CRITIC, REFERENCE, ROLLOUT
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.shapes import ModelShape
from workers.decoding.graphs import rounded_for_graphs
from workers.decoding.step import StepShape
from workers.model.head import CHUNK_LOGITS

_FP32 = 4
# Before any tensor: the interpreter with torch and Ray, or CUDA's context with NCCL's buffers.
_IDLE = {"cpu": 0.6 * GIB, "cuda": 1.5 * GIB}
_SERVER_OVERHEAD = 1.5 * GIB  # Its own context, activations and graphs.


@dataclass(frozen=True)
class Workload:
    shapes: Mapping[str, ModelShape]  # By the section of each role that has weights.
    mean_prompt: float
    longest_prompt: int
    context: int


@dataclass(frozen=True)
class Phase:
    name: str
    section: str  # Of the role that works in it.
    pool: PoolShape
    bytes: float


class _Batch(NamedTuple):
    """Prompts with their responses, each of which is at its limit."""

    prompts: float
    samples: int
    prompt_length: float
    response_length: float


def estimate(config: Config, workload: Workload, hardware: Hardware) -> list[Phase]:
    roles = _roles(config, workload, hardware)
    engines = _engines(config, workload, hardware)
    residents: dict[str, _Role | _Engine] = {**roles, **engines}
    rollout = config.actor_rollout_ref.rollout
    data = config.data
    response = min(rollout.response_length, workload.context - workload.mean_prompt)
    batch = _Batch(data.train_batch_size, rollout.n, workload.mean_prompt, response)
    longest = min(workload.longest_prompt + rollout.response_length, workload.context)

    def phase(name: str, section: str, working: float) -> Phase:
        owner = ACTOR if section == REFERENCE and config.reference_is_actor else section
        pool = hardware.pool_of(config, owner)
        others = [key for key in residents if key != owner and hardware.pool_of(config, key) == pool]
        resting = sum(residents[key].at_rest for key in others)
        return Phase(name, section, pool, _IDLE[hardware.device_type] + resting + working)

    def weight_syncs() -> Iterator[Phase]:
        actor, engine = roles[ACTOR], engines[ROLLOUT]
        if engine.pool == actor.pool:
            yield phase("weight sync", ROLLOUT, actor.parked + engine.sending + engine.receiving)
            return
        yield phase("weight sync (sending)", ACTOR, actor.at_rest + actor.parked + engine.sending)
        yield phase("weight sync (receiving)", ROLLOUT, engine.receiving)

    def phases() -> Iterator[Phase]:
        yield Phase("loading", ACTOR, hardware.pool, _IDLE[hardware.device_type] + roles[ACTOR].loading)
        yield from weight_syncs()
        generated = batch._replace(prompts=data.val_batch_size or math.inf) if config.trainer.val_only else batch
        yield phase("generation", ROLLOUT, engines[ROLLOUT].working(generated, workload.longest_prompt))
        for key, model in served_models(config.reward):
            inputs = _Batch(batch.prompts * batch.samples, 1, longest, model.rollout.response_length)
            yield phase(f"scoring ({key})", key, engines[key].working(inputs, longest))
        if config.trainer.val_only:
            return
        if config.uses_reference:
            limits = config.actor_rollout_ref.ref.pass_limits
            role = roles.get(REFERENCE, roles[ACTOR])
            yield phase("reference pass", REFERENCE, role.forward(role.tokens(batch, limits, longest)))
        updates: dict[str, UpdateConfig] = {CRITIC: config.critic, ACTOR: config.actor_rollout_ref.actor}
        for section in (section for section in updates if section in roles):
            own, role = updates[section], roles[section]
            tokens = role.tokens(
                batch._replace(prompts=min(batch.prompts, own.ppo_mini_batch_size)), own.pass_limits, longest
            )
            yield phase(f"{section.rpartition('.')[2]} update", section, role.update(tokens))

    return list(phases())


@dataclass(frozen=True)
class _Role:
    shape: ModelShape
    model: ModelConfig
    layout: Layout
    sharding: FrozenShardingConfig
    pool: PoolShape
    hardware: Hardware
    trains: bool
    has_head: bool = True

    @property
    def at_rest(self) -> float:
        offloads = self.hardware.device_type == "cuda"  # A CPU device's memory is host memory already.
        parks_moments = offloads and isinstance(self.sharding, ShardingConfig) and self.sharding.optimizer_offload
        parks_weights = offloads and self.sharding.param_offload
        return self._weights * (not parks_weights) + 2 * _FP32 * self._trained * (not parks_moments)

    @property
    def parked(self) -> float:
        """The weights that come back to the device for any pass or sync."""
        return self._weights * (self.hardware.device_type == "cuda" and self.sharding.param_offload)

    @property
    def loading(self) -> float:
        """A rank reads only its own slices. Before that, one rank checks a layer at a time, in host memory."""
        checked = (self.shape.embedding + self.shape.head + self.shape.per_layer) * _FP32
        return max(self._weights, checked * (self.hardware.device_type == "cpu"))

    def tokens(self, batch: _Batch, limits: PassLimits, longest: int) -> float:
        """In the largest micro-batch. A sequence over the budget runs all the same."""
        rows = min(math.ceil(batch.prompts * batch.samples / self._data_size), limits.sequences or math.inf)
        packed = math.ceil(rows / batch.samples) * batch.prompt_length + rows * batch.response_length
        if limits.tokens:  # Micro-batches are made equally large.
            packed /= math.ceil(packed / limits.tokens)
        return max(packed, longest) if self.model.use_remove_padding and not self.shape.is_eager else longest

    def forward(self, tokens: float) -> float:
        # Without gradients, eager attention holds its scores and their softmax in fp32.
        activations = tokens * self._layer_activations + self._scores(tokens) * (self._size + 2 * _FP32)
        return self.at_rest + self.parked + self._gathered + max(activations, self._logits(tokens))

    def update(self, tokens: float) -> float:
        shape = self.shape
        size = self._size
        stages = self.layout.pipeline
        # The first of several stages holds one micro-batch for each, and so as many layers as the model has.
        kept = shape.width * size if self.model.enable_gradient_checkpointing else self._layer_activations
        activations = tokens * (math.ceil(shape.layers / stages) * stages * kept + 2 * self._layer_activations)
        # A layer keeps its capped scores and their softmax, and the one in its backward pass has two gradients too.
        layers_kept = 1 if self.model.enable_gradient_checkpointing else math.ceil(shape.layers / stages) * stages
        activations += self._scores(tokens) * (layers_kept * (size + _FP32 + size * (size < _FP32)) + 2 * _FP32)
        head = shape.vocabulary * shape.width * self.has_head
        outer_gradients = 0 if self.model.uses_lora else self._outer * size + head * (_FP32 + size * (size < _FP32))
        state = self._weights + 3 * _FP32 * self._trained
        return state + self._gathered + outer_gradients + activations + self._logits(tokens)

    @property
    def _size(self) -> int:
        return _bytes_of(self.hardware.dtype)

    @property
    def _data_size(self) -> int:
        return self.pool.nodes * self.pool.devices_per_node // (self.layout.tensor * self.layout.pipeline)

    @property
    def _outer(self) -> int:
        """The parameters beside the layers, on the stage that has most."""
        parts = (self.shape.embedding, self.shape.head * self.has_head)
        return sum(parts) if self.layout.pipeline == 1 else max(parts)

    def _own_share(self, in_layers: float, outer: float) -> float:
        shards = self.layout.fsdp_size if self.layout.fsdp_size > 0 else self._data_size
        return (in_layers / self.layout.pipeline + outer) / (self.layout.tensor * shards)

    @property
    def _trained(self) -> float:
        if self.trains and self.model.uses_lora:
            return self._own_share(self.shape.per_lora_rank * max(self.model.lora_rank, 1), 0)
        return self._own_share(self.shape.in_layers, self._outer) * self.trains

    @property
    def _weights(self) -> float:
        is_narrow = not self.trains or (self.model.uses_lora and self.shape.stored_bytes == self._size)
        base = self._own_share(self.shape.in_layers, self._outer) * (self._size if is_narrow else _FP32)
        return base + _FP32 * self._trained * self.model.uses_lora

    @property
    def _gathered(self) -> float:
        """The embeddings and the head, the layer that runs, and the next."""
        return (self._outer + 2 * self.shape.per_layer / self.layout.tensor) * self._size

    @property
    def _layer_activations(self) -> float:
        """Per token: what a layer saves for its backward pass. Its norms compute in fp32."""
        shape = self.shape
        split = 3 * shape.query_width + 3 * shape.key_width + 4 * shape.mlp_width
        return (4 * shape.width + split / self.layout.tensor) * self._size + 2 * shape.width * _FP32

    def _scores(self, tokens: float) -> float:
        return self.shape.scores(tokens) / self.layout.tensor

    def _logits(self, tokens: float) -> float:
        chunk = min(CHUNK_LOGITS[self.hardware.device_type], tokens * self.shape.vocabulary)
        return 4 * _FP32 * chunk * self.has_head


@dataclass(frozen=True)
class _Engine:
    shape: ModelShape
    config: RolloutConfig
    pool: PoolShape
    hardware: Hardware
    shares_weights: bool = False  # With the actor.
    is_policy: bool = False

    @property
    def at_rest(self) -> float:
        if self.config.name == "embedded":
            stays = not self.is_policy and (self.hardware.device_type == "cpu" or not self.config.free_cache_engine)
            return self._weights * stays
        sleeps = self.config.free_cache_engine and self.hardware.device_type == "cuda"
        return _SERVER_OVERHEAD if sleeps else self._server(0)

    def working(self, batch: _Batch, longest_prompt: int) -> float:
        shape, config, size = self.shape, self.config, self._size
        if config.name != "embedded":
            return self._server(longest_prompt + batch.response_length)
        devices = self.pool.nodes * self.pool.devices_per_node
        responses = min(math.ceil(min(batch.prompts, 1e9) / devices) * batch.samples, config.max_num_seqs)
        prompts = math.ceil(responses / batch.samples)
        prefilled = min(prompts * batch.prompt_length, max(config.max_num_batched_tokens, longest_prompt))
        activations = prefilled * (4 * shape.width + 3 * shape.mlp_width) * size
        activations += shape.scores(longest_prompt) * (size + 2 * _FP32)
        step = StepShape(responses, prompts, batch.samples, math.ceil(batch.response_length), longest_prompt)
        if self.hardware.device_type == "cuda" and not config.enforce_eager and not shape.is_eager:
            step = rounded_for_graphs(step)
        # The cache grows in steps of a quarter.
        cached = 1.25 * (step.prompts * step.prompt_width + step.rows * step.own_width) * shape.cached_per_token * size
        return self._weights + cached + max(activations, 4 * _FP32 * step.rows * shape.vocabulary)

    @property
    def sending(self) -> float:
        """What a rank of the actor adds in a sync: a gathered layer in two forms, and the bucket that it fills."""
        gathered = 2 * max(self.shape.per_layer, self.shape.embedding) * self._size * (not self.shares_weights)
        takes_no_bucket = self.config.name == "embedded" and self.pool == self.hardware.pool
        return gathered + self._bucket * (not takes_no_bucket)

    @property
    def receiving(self) -> float:
        """A server's bucket is flattened for it, and it takes a copy. Its cache comes back only afterwards."""
        if self.config.name == "embedded":
            return self._weights
        keeps_cache = self.hardware.device_type == "cuda" and not self.config.free_cache_engine
        return (self._server(0) if keeps_cache else self._weights + _SERVER_OVERHEAD) + 2 * self._bucket

    @property
    def _bucket(self) -> float:
        """A tensor over the size is a bucket of its own."""
        asked = self.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        return max(min(asked, self.shape.parameters * self._size), self.shape.embedding * self._size)

    @property
    def _size(self) -> int:
        return _bytes_of(self.config.dtype_beside(self.hardware.dtype))

    @property
    def _weights(self) -> float:
        prepacks = self.config.name == "embedded" and self.hardware.device_type == "cpu" and self._size == _FP32
        return ((not self.shares_weights) + prepacks) * self.shape.parameters * self._size / self._split

    @property
    def _split(self) -> int:
        return self.config.tensor_model_parallel_size * self.config.pipeline_model_parallel_size

    def _server(self, tokens: float) -> float:
        """It takes its share of a GPU, and needs at least the weights and one sequence."""
        needed = self._weights + _SERVER_OVERHEAD + tokens * self.shape.cached_per_token * self._size / self._split
        if self.hardware.device_type == "cpu":
            return needed
        share = self.config.gpu_memory_utilization * self.hardware.memory
        return share if needed <= share else math.inf


def _roles(config: Config, workload: Workload, hardware: Hardware) -> dict[str, _Role]:
    actor = config.actor_rollout_ref.actor
    ref = config.actor_rollout_ref.ref
    model = config.actor_rollout_ref.model
    critic, trains = config.critic, not config.trainer.val_only
    settings = {
        ACTOR: (model, actor.layout, actor.fsdp_config),
        REFERENCE: (ModelConfig(), ref.layout, ref.fsdp_config),
        CRITIC: (critic.model, critic.layout, critic.fsdp),
    }
    return {
        key: _Role(
            shape, *settings[key], hardware.pool_of(config, key), hardware, trains and key != REFERENCE, key != CRITIC
        )
        for key, shape in workload.shapes.items()
        if key in settings
    }


def _engines(config: Config, workload: Workload, hardware: Hardware) -> dict[str, _Engine]:
    roles = config.actor_rollout_ref
    pool = hardware.pool_of(config, ROLLOUT)
    is_alone = pool == hardware.pool and pool.nodes * pool.devices_per_node == 1
    shares = roles.rollout.name == "embedded" and is_alone and hardware.dtype == "float32" and not roles.model.uses_lora
    return {ROLLOUT: _Engine(workload.shapes[ACTOR], roles.rollout, pool, hardware, shares, is_policy=True)} | {
        key: _Engine(workload.shapes[key], model.rollout, hardware.pool_of(config, key), hardware)
        for key, model in served_models(config.reward)
    }


def _bytes_of(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)
