"""Checks on a `rollout` section, the policy's or a reward model's."""

from collections.abc import Iterator

from configs.errors import LockstepError
from configs.replicas import PoolShape, count_replicas
from configs.roles import EngineSpec
from configs.schema import RolloutConfig, SamplingConfig
from configs.sections import ACTOR, MTP


def engine_problems(rollout: RolloutConfig, path: str, pool: PoolShape | None) -> Iterator[str]:
    """`pool` is None while its size is unknown."""
    if rollout.name == "embedded" and rollout.devices_per_replica != 1:
        yield (
            f"{path}: tensor_model_parallel_size x data_parallel_size x pipeline_model_parallel_size is "
            f"{rollout.devices_per_replica}, but the embedded engine runs one replica per device. "
            f"Set them to 1, or set {path}.name to vllm or sglang."
        )
    elif pool:
        try:
            count_replicas(rollout, path, pool)
        except LockstepError as error:
            yield str(error)
    if rollout.name == "embedded" and rollout.quantization:
        yield f"{path}.quantization is for vllm and sglang. Remove it, or set {path}.name."
    if rollout.name == "sglang" and rollout.repetition_penalty > 2:
        yield f"{path}.repetition_penalty must be at most 2 on sglang."
    yield from _expert_problems(rollout, path)
    yield from _sampling_problems(rollout, path, rollout.name)


def policy_engine_problems(rollout: RolloutConfig, path: str, pool: PoolShape | None) -> Iterator[str]:
    yield from engine_problems(rollout, path, pool)
    yield from _sampling_problems(rollout.val_kwargs, f"{path}.val_kwargs", rollout.name)
    if rollout.replay_top_p and rollout.name == "vllm":
        yield f"{path}.replay_top_p is not supported on vllm. Use sglang or embedded, or sample with top_p=1."
    if rollout.replay_top_p and rollout.name == "sglang" and not 0 < rollout.top_k <= 4096:
        yield f"{path}.replay_top_p needs a {path}.top_k from 1 to 4096 on sglang, which returns no larger sets."
    if rollout.name == "sglang" and rollout.quantization:
        yield f"{path}.quantization is not supported on sglang, whose quantized layers cannot take new weights."


def server_problems(engine: EngineSpec, device_type: str) -> Iterator[str]:
    """Those that show once the kind of device is known."""
    if engine.config.expert_ranks > 1 and device_type == "cpu":
        yield (
            f"{engine.section}.expert_parallel_size must be 1 on a CPU, where {engine.config.name} has no kernel for "
            "it. tensor_model_parallel_size still splits each expert."
        )
    if engine.config.name == "sglang" and engine.mtp.uses_draft_layers("sglang") and device_type == "cpu":
        yield (
            f"{MTP}.method=mtp cannot run on a CPU with sglang, which has no attention for draft layers there. "
            f"Set {MTP}.method=ngram, or {engine.section}.name=vllm."
        )
    if engine.records_routes:
        yield from _route_problems(engine.config, engine.section, device_type)


def _route_problems(rollout: RolloutConfig, path: str, device_type: str) -> Iterator[str]:
    key = f"{ACTOR}.router_replay.mode"
    if device_type == "cpu":
        yield (
            f"{key}=R3 needs the engine's routes, and {rollout.name} records none on a CPU. "
            f"Set {path}.name=embedded, or {key}=R2."
        )
    if rollout.name == "vllm" and rollout.pipeline_model_parallel_size > 1:
        devices = rollout.tensor_model_parallel_size * rollout.pipeline_model_parallel_size
        yield (
            f"{key}=R3 needs the engine's routes, and vllm records none with pipeline stages. "
            f"Under {path}, set pipeline_model_parallel_size=1 tensor_model_parallel_size={devices}."
        )
    if rollout.name == "vllm" and not rollout.enable_prefix_caching:
        yield f"{key}=R3 needs the engine's routes, and vllm records them only with {path}.enable_prefix_caching=true."


def _expert_problems(rollout: RolloutConfig, path: str) -> Iterator[str]:
    size = rollout.expert_parallel_size
    devices = rollout.tensor_model_parallel_size * rollout.data_parallel_size
    if rollout.name != "embedded" and devices % size:
        yield (
            f"{path}.expert_parallel_size={size} does not divide tensor_model_parallel_size x data_parallel_size = "
            f"{devices}. Set it to {devices}."
        )


def engine_warnings(rollout: RolloutConfig, path: str) -> Iterator[str]:
    if rollout.name != "embedded" and rollout.expert_ranks != rollout.expert_parallel_size:
        yield (
            f"{path}.expert_parallel_size={rollout.expert_parallel_size} acts as {rollout.expert_ranks}: "
            f"{rollout.name} divides the experts among the devices of one server."
        )


def _sampling_problems(sampling: SamplingConfig, path: str, engine: str) -> Iterator[str]:
    if engine == "vllm" and 0 < sampling.sampling_temperature < 0.01:
        yield f"{path}.temperature must be 0 or at least 0.01 on vllm, which would quietly raise it."
