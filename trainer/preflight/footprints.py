"""The bytes that a role's shard, or a replica of its engine, takes on one device."""

import math
from typing import NamedTuple

import torch

from configs.roles import EngineSpec, RoleSpec
from configs.schema import PassLimits, ShardingConfig
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.shapes import ModelShape
from trainer.preflight.traffic import Passes
from workers.decoding.graphs import rounded_for_graphs
from workers.decoding.step import StepShape
from workers.model.fast_paths import COSTLY_PASS_TOKENS
from workers.model.head import CHUNK_LOGITS, STRIP_LOGITS
from workers.parallel.dims import ParallelDims
from workers.parallel.sharded import uses_fsdp

_FP32 = 4
_SERVER_OVERHEAD = 1.5 * GIB  # Its own context, activations and graphs.


class Responses(NamedTuple):
    """Prompts with their responses, each of which is at its limit."""

    prompts: float
    samples: int
    prompt_length: float
    response_length: float
    image_tokens: float = 0  # Of a prompt.

    @property
    def image_share(self) -> float:
        """Of the packed tokens."""
        return self.image_tokens / (self.prompt_length + self.samples * self.response_length)


class ShardFootprint:
    def __init__(self, role: RoleSpec, shape: ModelShape, hardware: Hardware, updates: bool, longest: int) -> None:
        """A run that only evaluates makes no updates, but holds the actor's weights as any other does."""
        self.role = role
        self.pool = hardware.pool_of(role)
        self._shape = shape
        self._dims = ParallelDims(role.layout, self.pool.size)
        self._updates = updates
        self._longest = longest
        self._device_type = hardware.device_type
        self._offloads = hardware.device_type == "cuda"  # A CPU device's memory is host memory already.
        self._size = _bytes_of(hardware.dtype)
        self._uses_fsdp = uses_fsdp(self.pool.size, getattr(torch, hardware.dtype), hardware.device_type)
        self._has_head = role.outputs == "log_probs"
        self._packs = role.model.use_remove_padding and shape.packs
        # The TP ranks that divide the tokens between a layer's blocks.
        self._sequence_ranks = self._dims.tensor if self._packs and shape.splits_attention else 1

    @property
    def at_rest(self) -> float:
        sharding = self.role.sharding
        parks_moments = self._offloads and isinstance(sharding, ShardingConfig) and sharding.optimizer_offload
        return self._weights - self.parked + (self._moments if self._updates and not parks_moments else 0)

    @property
    def _moments(self) -> float:
        return 2 * _FP32 * self._trained - self.streamed_moments

    @property
    def streamed_moments(self) -> float:
        """They are in host memory. The part that steps takes the place of activations, which are freed by then."""
        sharding = self.role.sharding
        streams = self._offloads and isinstance(sharding, ShardingConfig) and sharding.optimizer_streaming
        return 2 * _FP32 * self._trained if streams else 0

    @property
    def parked(self) -> float:
        """The weights that come back to the device for any pass or sync."""
        return self._weights if self._offloads and self.role.sharding.param_offload else 0

    @property
    def awake(self) -> float:
        return self.at_rest + self.parked

    @property
    def snapshot(self) -> float:
        """In host memory, while a checkpoint is written. Ranks that hold the same slice share it out."""
        contents = self.role.update.checkpoint.save_contents if self.role.update else ()
        numbers = ("model" in contents) + 2 * ("optimizer" in contents)
        return numbers * _FP32 * self._trained * self._dims.shards / self._dims.fsdp_ranks

    @property
    def loading(self) -> float:
        """A rank reads only its own slices. Before that, one rank checks a layer at a time, in host memory."""
        checked = (self._shape.embedding + self._shape.head + self._shape.per_layer) * _FP32
        return max(self._weights, checked) if self._device_type == "cpu" else self._weights

    def passes(self, batch: Responses, limits: PassLimits) -> Passes:
        dims = self._dims
        sequences = math.ceil(batch.prompts * batch.samples / dims.data)
        tokens = self._largest_pass(batch, min(sequences, limits.sequences or math.inf), limits.tokens)
        count = math.ceil(round(self._tokens_of(batch, sequences) / tokens, 3))
        node_size = self.pool.devices_per_node
        return Passes(self.role, self._shape, dims, node_size, self._size, count, tokens / dims.context)

    @property
    def stage_layers(self) -> int:
        return math.ceil(self._shape.layers / self._dims.pipeline)

    def fullest_pass(self, batch: Responses, limits: PassLimits) -> float:
        """A rank's tokens. Shorter responses can fill the budget, where the longest are cut into smaller passes."""
        sequences = min(math.ceil(batch.prompts * batch.samples / self._dims.data), limits.sequences or math.inf)
        tokens = min(sequences * self._longest, (limits.tokens or math.inf) * self._dims.context)
        return max(tokens, self._longest) / self._dims.context

    def _largest_pass(self, batch: Responses, sequences: float, budget: int | None) -> float:
        """A sequence over the budget runs all the same."""
        tokens = self._tokens_of(batch, sequences)
        if not self._packs:
            tokens = min(tokens, budget or math.inf, COSTLY_PASS_TOKENS if self._shape.is_eager else math.inf)
        elif budget:  # Micro-batches are made equally large.
            tokens /= math.ceil(tokens / (budget * self._dims.context))
        return max(tokens, self._longest)

    def _tokens_of(self, batch: Responses, sequences: float) -> float:
        if not self._packs:
            return sequences * self._longest
        return math.ceil(sequences / batch.samples) * batch.prompt_length + sequences * batch.response_length

    def forward(self, tokens: float) -> float:
        # Without gradients, eager attention holds its scores and their softmax in fp32.
        activations = tokens * self._layer_activations + self._attention_scores(tokens) * (self._size + 2 * _FP32)
        activations += tokens * self._shape.scanned_per_token * _FP32
        return self.awake + self._gathered + max(activations, self._logits(tokens))

    def update(self, tokens: float, micro_batches: int) -> float:
        state = self._weights + self._moments
        gradients = _FP32 * self._trained
        activations = self._saved_activations(tokens) - self.offloaded_activations(tokens)
        # The first backward pass frees a layer's activations as it makes its gradients. Later passes hold both.
        in_turn = max(gradients, activations) if micro_batches == 1 else gradients + activations
        whole_gradients = self._outer_gradients + self._expert_gradients + self._unreduced_gradients
        return state + self._gathered + in_turn + whole_gradients + self._logits(tokens)

    def tower(self, image_tokens: float) -> float:
        model = self.role.model
        trains = self._updates and model.trains_tower
        return image_tokens * self._shape.in_tower_per_token(trains, model.enable_gradient_checkpointing) * self._size

    def offloaded_activations(self, tokens: float) -> float:
        if not (self._offloads and self.role.model.enable_activation_offload):
            return 0
        return self._saved_activations(tokens) - self._saved_activations(tokens, of_one_layer=True)

    def _saved_activations(self, tokens: float, of_one_layer: bool = False) -> float:
        # The first of several stages holds one micro-batch for each, and so as many layers as the model has.
        recomputed = self.role.model.recomputed_of(self.stage_layers) * self._dims.pipeline
        kept = self.stage_layers * self._dims.pipeline - recomputed
        if of_one_layer:
            recomputed, kept = (0, 1) if kept else (1, 0)
        layers_with_scores = kept + min(recomputed, 1)
        layers_with_scans = min(layers_with_scores, self._shape.states.layers)
        # A layer saves its capped scores and their softmax, and the one in its backward pass has two gradients too.
        per_score = layers_with_scores * (self._size + self._in_both_precisions) + 2 * _FP32
        per_input = self._shape.width * self._size / self._sequence_ranks
        per_token = recomputed * per_input + (kept + 2) * self._layer_activations
        per_token += layers_with_scans * self._shape.scanned_per_token * _FP32
        return tokens * per_token + self._attention_scores(tokens) * per_score

    @property
    def _outer_gradients(self) -> float:
        """They are whole until the backward pass ends."""
        if self.role.model.uses_lora:
            return 0
        head = self._shape.vocabulary * self._shape.width if self._has_head else 0
        return self._outer * self._size + head * self._in_both_precisions

    @property
    def _unreduced_gradients(self) -> float:
        """Those that wait for the last micro-batch."""
        sharding = self.role.sharding
        if not isinstance(sharding, ShardingConfig) or not sharding.reduce_once:
            return 0
        parameters = self._trained * self._dims.shards if self.role.model.uses_lora else self._outer + self._in_stage
        return parameters * (_FP32 if sharding.reduce_dtype == "fp32" else self._size)

    @property
    def _in_both_precisions(self) -> int:
        """The bytes of a number that is computed in fp32, and cast if the compute precision is lower."""
        return _FP32 + self._size if self._size < _FP32 else _FP32

    @property
    def _outer(self) -> int:
        return self._shape.beside_layers(self._dims.pipeline, self._has_head)

    def _own_share(self, in_layers: float, outer: float) -> float:
        return (in_layers / self._dims.pipeline + outer) / (self._dims.tensor * self._dims.shards)

    @property
    def _own_parameters(self) -> float:
        """TP does not split the experts."""
        shape = self._shape
        dims = self._dims
        experts = shape.in_experts / (dims.pipeline * dims.expert * dims.expert_shards)
        return self._own_share(shape.in_layers - shape.in_experts, self._outer) + experts

    @property
    def _trained(self) -> float:
        """Parameters."""
        model = self.role.model
        if not self.role.trains:
            return 0
        if model.uses_lora:
            return self._own_share(self._shape.per_lora_rank * max(model.lora_rank, 1), 0)
        return self._own_parameters

    @property
    def _weights(self) -> float:
        parameters = self._own_parameters
        if not self.role.trains:
            return parameters * self._size
        if not self.role.model.uses_lora:
            return parameters * _FP32
        base_size = self._size if self._shape.stored_bytes == self._size else _FP32  # A base is never rounded.
        return parameters * base_size + self._trained * _FP32

    @property
    def _gathered(self) -> float:
        """The embeddings and the head, and either all layers or the one that runs and the next."""
        if not self._uses_fsdp:
            return 0
        in_layers = self._in_stage + self._per_layer if self.role.sharding.keep_gathered else 2 * self._per_layer
        return (self._outer + in_layers) * self._size

    @property
    def _in_stage(self) -> float:
        """The parameters of all the layers that a rank computes with."""
        shape = self._shape
        dims = self._dims
        return ((shape.in_layers - shape.in_experts) / dims.tensor + shape.in_experts / dims.expert) / dims.pipeline

    @property
    def _per_layer(self) -> float:
        """The parameters that a rank computes with."""
        experts = self._shape.experts_per_layer
        return (self._shape.per_layer - experts) / self._dims.tensor + experts / self._dims.expert

    @property
    def _expert_gradients(self) -> float:
        """One layer's, whole and as FSDP reduces them. With an adapter, its changed weights and their gradients."""
        return self._shape.experts_per_layer / self._dims.expert * (self._size + _FP32)

    @property
    def _layer_activations(self) -> float:
        """Per token: what a layer saves for its backward pass. Its norms compute in fp32."""
        shape = self._shape
        dims = self._dims
        # With CP, queries, keys and values are there in a second form.
        attention = (4 if dims.context > 1 else 3) * (shape.query_width + shape.key_width) / dims.tensor
        # A token is copied for each of its experts, and so is its output. With EP each arrives as another copy.
        copies = shape.chosen_experts * (3 if dims.expert > 1 else 2)
        is_plain = dims.tensor == 1 and not self.role.model.uses_lora
        wide = 2 if self._device_type == "cpu" and shape.takes_mlp_kernel and is_plain else 4
        mlp = (wide * shape.mlp_width + copies * shape.width) / (self._sequence_ranks if copies else dims.tensor)
        between_blocks = 2 * shape.width * (self._size + _FP32) / self._sequence_ranks
        return (2 * shape.width + attention + mlp) * self._size + between_blocks

    def _attention_scores(self, tokens: float) -> float:
        return 0 if self._packs else self._shape.attention_scores(tokens, self._longest) / self._dims.tensor

    def _logits(self, tokens: float) -> float:
        if not self._has_head:
            return 0
        logits = tokens / self._dims.tensor * self._shape.vocabulary
        chunk, strip = (min(limits[self._device_type], logits) for limits in (CHUNK_LOGITS, STRIP_LOGITS))
        return _FP32 * (chunk + 3 * strip)


class EngineFootprint:
    def __init__(self, role: RoleSpec, engine: EngineSpec, shape: ModelShape, hardware: Hardware) -> None:
        self.role = role
        self.config = config = engine.config
        self.pool = hardware.pool_of(engine)
        self._shape = shape
        self._memory = hardware.memory
        self._is_on_gpu = hardware.device_type == "cuda"
        self._is_embedded = config.name == "embedded"
        self._packs = role.model.use_remove_padding and shape.packs
        self._size = _bytes_of(config.dtype_beside(hardware.dtype))
        self._split = config.tensor_model_parallel_size * config.pipeline_model_parallel_size
        self._is_in_the_actor = self._is_embedded and role.trains and self.pool == hardware.pool_of(role)
        is_whole = self.pool.size == 1 and hardware.dtype == "float32" and not role.model.uses_lora
        # Of a bucket, what each of the actor's ranks packs for another pool.
        self._sent_share = 0 if self.pool == hardware.pool_of(role) else 1 / hardware.pool_of(role).size
        self._shares_weights = self._is_in_the_actor and is_whole

    @property
    def at_rest(self) -> float:
        sleeps = self.config.free_cache_engine and self._is_on_gpu
        if not self._is_embedded:
            return _SERVER_OVERHEAD if sleeps else self._server(0)
        return 0 if sleeps or self.role.trains else self._weights  # The policy's come back with each sync.

    def working(self, batch: Responses, longest_prompt: int) -> float:
        if not self._is_embedded:
            return self._server(longest_prompt + batch.response_length)
        shape = self._shape
        config = self.config
        responses = min(math.ceil(min(batch.prompts, 1e9) / self.pool.size) * batch.samples, config.max_num_seqs)
        prompts = math.ceil(responses / batch.samples)
        prefilled = min(prompts * batch.prompt_length, max(config.max_num_batched_tokens, longest_prompt))
        activations = prefilled * ((4 + 2 * shape.chosen_experts) * shape.width + 3 * shape.mlp_width) * self._size
        activations += prefilled * shape.scanned_per_token * _FP32
        in_images = prefilled * batch.image_tokens / batch.prompt_length if batch.image_tokens else 0
        activations = max(activations, in_images * shape.in_tower_per_token(False, False) * self._size)
        if not self._packs:
            activations += shape.attention_scores(prefilled, longest_prompt) * (self._size + 2 * _FP32)
        step = StepShape(responses, prompts, batch.samples, math.ceil(batch.response_length), longest_prompt)
        if self._is_on_gpu and not config.enforce_eager and self._packs:
            step = rounded_for_graphs(step)
        stored_prompts = step.prompts if self._packs else step.responses
        cached_tokens = stored_prompts * step.prompt_width + step.responses * step.own_width
        cache = 1.25 * cached_tokens * shape.cached_per_token * self._size  # It grows in steps of a quarter.
        cache += 1.25 * (step.prompts + step.responses) * shape.states.numbers * _FP32
        return self._weights + cache + max(activations, 4 * _FP32 * step.responses * shape.vocabulary)

    @property
    def sending(self) -> float:
        """What a rank of the actor adds in a sync: a gathered layer in two forms, and the bucket that it fills."""
        if self._shares_weights:
            return 0
        gathered = 2 * max(self._shape.per_layer, self._shape.embedding) * self._size
        if self._is_in_the_actor:
            return gathered
        return gathered + self._bucket + self._bucket * self._sent_share

    @property
    def receiving(self) -> float:
        """A server's bucket is flattened for it, and it takes a copy. Its cache comes back only afterwards."""
        if self._is_embedded:
            return self._weights
        keeps_cache = self._is_on_gpu and not self.config.free_cache_engine
        held = self._server(0) if keeps_cache else self._weights + _SERVER_OVERHEAD
        return held + 2 * self._bucket

    @property
    def _bucket(self) -> float:
        """A tensor over the size is a bucket of its own."""
        asked = self.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        return max(min(asked, self._shape.parameters * self._size), self._shape.embedding * self._size)

    @property
    def _weights(self) -> float:
        copies = 0 if self._shares_weights else 1
        if self._is_embedded and not self._is_on_gpu:
            copies += 1  # Prepacked for the CPU's matrix products.
        experts = self._shape.in_experts
        # vLLM divides the experts among its data-parallel ranks too.
        data_ranks = self.config.data_parallel_size if self.config.name == "vllm" else 1
        held = self._shape.parameters - experts + experts / data_ranks
        return copies * held * self._size / self._split

    def _server(self, tokens: float) -> float:
        """It takes its share of a GPU, and needs at least the weights and one sequence."""
        needed = self._weights + _SERVER_OVERHEAD + tokens * self._shape.served_per_token * self._size / self._split
        if not self._is_on_gpu:
            return needed
        share = self.config.gpu_memory_utilization * self._memory
        return share if needed <= share else math.inf


def _bytes_of(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)
