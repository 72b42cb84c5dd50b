"""The `actor_rollout_ref.rollout` section."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from configs.schema.models import LogProbPassConfig, PoolConfig
from configs.schema.setting import setting


@dataclass(frozen=True)
class SamplingConfig:
    n: int = setting(1, "Responses per prompt", at_least=1)
    temperature: float = setting(1.0, "0 is greedy", at_least=0)
    top_k: int = setting(-1, "Keep the k likeliest tokens; -1 or 0: all", at_least=-1)
    top_p: float = setting(1.0, "Keep the likeliest tokens that add up to this", above=0, at_most=1)
    do_sample: bool | None = setting(None, "false is greedy whatever the temperature; null: the temperature decides")

    @property
    def sampling_temperature(self) -> float:
        return 0.0 if self.do_sample is False else self.temperature


@dataclass(frozen=True)
class AgentConfig:
    num_workers: int | None = setting(None, "Agent processes; null: one per 8 cores, from 1 to 8", at_least=1)
    default_agent_loop: str | None = setting(
        None, "For rows without agent_name; null: tool_agent with an environment or enabled tools, else one turn"
    )
    agent_loop_config_path: str | None = setting(None, "A YAML list of your agents: name, and _target_ or command")
    max_concurrent_sessions: int | None = setting(None, "Over all processes; null: what the engine takes", at_least=1)
    session_timeout: float = setting(
        3600.0, "Seconds that a session of any but the single-turn agent may take", above=0
    )
    max_turn_tokens: int | None = setting(
        None, "Limit on each reply of a session; null: what is left of the response limit", at_least=1
    )
    max_failure_ratio: float = setting(0.5, "The run stops if more of a batch's sessions fail", at_least=0, at_most=1)
    max_tool_failure_ratio: float = setting(
        0.5, "The run stops if more of a tool's calls in a batch fail by its own fault", at_least=0, at_most=1
    )
    turn_rewards: Literal["auto", "ignore", "score", "token"] = setting(
        "auto",
        "Tool and turn rewards; auto: left to a scorer that reads them, else added to the score, but a custom reward "
        "function that takes extra_info and does not read them stops the run; ignore: only shown to scorers; "
        "score: added; token: added, on their turn's end",
    )
    gateway_host: str = setting("127.0.0.1", "The address on which the OpenAI-compatible gateway listens")


@dataclass(frozen=True)
class MultiTurnConfig:
    enable: bool = setting(False, "Make tool_agent the default agent")
    tool_config_path: str | None = setting(None, "A YAML file of tool classes")
    function_tool_path: tuple[str, ...] = setting((), "Python files or pkg:// modules with decorated tools or formats")
    format: str = setting("hermes", "Of the model's calls: hermes, qwen3_coder, glm, seed, gpt-oss, or your own")
    max_assistant_turns: int | None = setting(None, "Limit on the model's replies; null or 0: none", at_least=0)
    max_user_turns: int | None = setting(None, "Limit on the rounds of tool calls; null or 0: none", at_least=0)
    cut_turn_message: str | None = setting(
        "Your reply was too long, and was cut off. No call in it has run. Be brief.",
        "What tool_agent tells the model after agent.max_turn_tokens has cut a reply; null: the session ends there",
    )
    max_parallel_calls: int = setting(1, "Calls of one reply that run; the others get an error text", at_least=1)
    max_tool_response_length: int | None = setting(
        None, "Characters of a tool's output that the model sees; null: what the session has room for", at_least=1
    )
    tool_response_truncate_side: Literal["left", "right", "middle"] = setting("middle", "Which part is cut")
    tool_timeout: float = setting(60.0, "Seconds that one call may take", above=0)


@dataclass(frozen=True)
class EnvironmentConfig:
    factory: str | None = setting(None, "FILE.py:NAME of a class, a function that builds an object, or a dict of them")
    kwargs: Mapping[str, Any] = setting({}, "Keyword arguments of the factory")
    timeout: float = setting(300.0, "Seconds for each of the factory, reset, get_reward and _close", above=0)
    reuse: bool = setting(False, "Reset an earlier session's object, as TRL does; false: each session builds its own")


@dataclass(frozen=True)
class LongTailConfig:
    mode: Literal["wait", "defer", "partial"] = setting(
        "wait", "For the last groups of a batch; defer: sample them afresh later; partial: continue them later"
    )
    extra_ratio: float | None = setting(
        None, "Further prompts to launch, as a share of the batch; null: 0.25 with defer, and 1 with partial", above=0
    )
    max_off_policy_threshold: int = setting(8, "With partial: the steps that a group may take part in", at_least=1)
    max_off_policy_strategy: Literal["wait", "drop"] = setting(
        "wait", "For a group that reaches that limit; wait: the batch waits for it; drop: it is given up"
    )

    @property
    def ratio(self) -> float:
        if self.mode == "wait":
            return 0.0
        return self.extra_ratio or (0.25 if self.mode == "defer" else 1.0)

    def extra_groups(self, size: int) -> int:
        return math.ceil(round(self.ratio * size, 9))  # 0.1 * 30 is a little over 3.


@dataclass(frozen=True)
class EngineKwargsConfig:
    vllm: Mapping[str, Any] = setting({}, "Further flags of `vllm serve`, as name: value")
    sglang: Mapping[str, Any] = setting({}, "Further flags of SGLang's server, as name: value")


@dataclass(frozen=True)
class WeightSyncConfig:
    backend: Literal["auto", "ipc", "nccl", "gloo", "folder"] = setting("auto", "auto: ipc on GPUs, gloo on CPUs")
    update_weights_bucket_megabytes: float = setting(2048.0, "Weights sent at a time", above=0)


@dataclass(frozen=True)
class DisaggregationConfig:
    enabled: bool = setting(False, "Separate prefill and decode servers are not built; other values here are refused")
    prefill_replicas: int = setting(1, "Likewise")
    decode_replicas: int = setting(1, "Likewise")
    decode_tensor_model_parallel_size: int | None = setting(None, "Likewise")
    transfer_backend: str = setting("nixl", "Likewise")
    bootstrap_port: int | None = setting(None, "Likewise")
    ib_device: str | None = setting(None, "Likewise")


@dataclass(frozen=True)
class ServerConfig:
    """The keys that only vLLM and SGLang have."""

    server_python: str | None = setting(None, "The interpreter that has the engine; null: the trainer's")
    server_timeout: float = setting(600.0, "Seconds that a server may go without progress", above=0)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", "auto follows trainer.precision")
    quantization: str | None = setting(None, "The engine's name of a method, such as fp8")
    load_format: str = setting("auto", "auto: the files, but random weights for an unquantized policy until its sync")
    gpu_memory_utilization: float = setting(0.5, "The server's share of each GPU's memory", above=0, at_most=1)
    free_cache_engine: bool = setting(True, "Release that memory during training")
    enable_chunked_prefill: bool = setting(True, "Prefill a long prompt in several steps")
    cudagraph_capture_sizes: tuple[int, ...] | None = setting(None, "Batch sizes that get a CUDA graph", at_least=1)
    scheduling_policy: str = setting("fcfs", "The engine's name for the order in which it serves requests")
    disable_log_stats: bool = setting(True, "false: the server keeps statistics, in its log or at /metrics")
    expert_parallel_size: int = setting(
        1, "Devices that each hold whole experts; 1: TP splits every expert", at_least=1
    )
    layered_summon: bool = setting(False, "Has no effect: weights always move in buckets")
    multi_stage_wake_up: bool = setting(False, "Has no effect: weights always wake before the cache")
    skip_tokenizer_init: bool = setting(False, "Has no effect: Lockstep tokenizes, and sends the server ids")
    quantization_config_file: str | None = setting(None, "Not supported; a value is refused")
    mtp: Mapping[str, Any] | None = setting(None, "Enabling it is refused: the policy's drafts are set in model.mtp")
    engine_kwargs: EngineKwargsConfig = field(default_factory=EngineKwargsConfig)
    checkpoint_engine: WeightSyncConfig = WeightSyncConfig()
    disaggregation: DisaggregationConfig = DisaggregationConfig()

    def dtype_beside(self, trainers_dtype: str) -> str:
        return trainers_dtype if self.dtype == "auto" else self.dtype


@dataclass(frozen=True)
class RolloutConfig(ServerConfig, PoolConfig, LogProbPassConfig, SamplingConfig):
    name: Literal["embedded", "vllm", "sglang"] = setting("embedded", "The engine that generates")
    seed: int = setting(42, "Each request's seed follows from this, the step and the row", at_least=0)
    repetition_penalty: float = setting(1.0, "On the tokens of prompt and response; 1 is off", above=0)
    replay_top_p: bool = setting(False, "Normalise the trainer's log-probs over the tokens that top-p and top-k kept")
    max_log_prob_gap: float = setting(0.1, "Limit on the mean gap to the actor's log-probs after a sync", above=0)
    enable_prefix_caching: bool = setting(True, "Reuse the cache of a shared prefix, such as a session's earlier turns")
    enforce_eager: bool = setting(False, "No CUDA graphs")
    ignore_eos: bool = setting(False, "Generate up to the length limit")
    prompt_length: int = setting(512, "Limit on a prompt; the smaller of this and the data limit holds", at_least=1)
    response_length: int = setting(512, "Limit on a response", at_least=1)
    max_model_len: int | None = setting(None, "Limit on both together; null: the model's position limit", at_least=2)
    limit_images: int | None = setting(None, "Limit on the images of one dialogue; null: none", at_least=0)
    max_num_seqs: int = setting(256, "Responses that one replica decodes at once", at_least=1)
    max_num_batched_tokens: int = setting(8192, "Prompt tokens that one replica prefills at once", at_least=1)
    tensor_model_parallel_size: int = setting(
        1, "A server replica takes the product of these three sizes in devices", at_least=1
    )
    data_parallel_size: int = setting(1, "Likewise", at_least=1)
    pipeline_model_parallel_size: int = setting(1, "Likewise", at_least=1)
    custom: Mapping[str, Any] = setting({}, "Any values for your own agent loops to read")
    val_kwargs: SamplingConfig = SamplingConfig(temperature=0.0)
    long_tail: LongTailConfig = LongTailConfig()
    agent: AgentConfig = AgentConfig()
    multi_turn: MultiTurnConfig = MultiTurnConfig()
    environment: EnvironmentConfig = field(default_factory=EnvironmentConfig)

    @property
    def devices_per_replica(self) -> int:
        return self.tensor_model_parallel_size * self.data_parallel_size * self.pipeline_model_parallel_size

    @property
    def expert_ranks(self) -> int:
        """`expert_parallel_size`, as near as the engine comes. Each data-parallel rank of SGLang is a server apart."""
        if self.name == "vllm" and self.expert_parallel_size > 1:
            return self.tensor_model_parallel_size * self.data_parallel_size
        return math.gcd(self.expert_parallel_size, self.tensor_model_parallel_size)

    @property
    def narrows_sampling(self) -> bool:
        return self.sampling_temperature > 0 and (self.top_p < 1 or self.top_k > 0)

    @property
    def log_prob_temperature(self) -> float:
        """Greedy decoding has no temperature to divide by."""
        return self.sampling_temperature or 1.0
