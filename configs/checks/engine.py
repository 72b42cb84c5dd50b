"""Checks on a `rollout` section, the policy's or a reward model's."""

from collections.abc import Iterator

from configs.errors import LockstepError
from configs.replicas import PoolShape, replicas_per_node
from configs.schema import DisaggregationConfig, RolloutConfig, SamplingConfig, ServerConfig
from configs.schema.setting import changed_keys

# Keys that verl's files have, and why only their default is accepted.
UNSUPPORTED = {
    "expert_parallel_size": "experts are split by tensor_model_parallel_size",
    "layered_summon": "weights always move in buckets",
    "multi_stage_wake_up": "weights always wake before the cache",
    "limit_images": "inputs are text only",
    "skip_tokenizer_init": "Lockstep needs the tokenizer, and always sends the server ids",
    "quantization_config_file": "use quantization and engine_kwargs",
}


def engine_problems(rollout: RolloutConfig, path: str, pool: PoolShape | None) -> Iterator[str]:
    """`pool` is None while its size is unknown."""
    changed = changed_keys(rollout, ServerConfig())
    if rollout.name == "embedded" and rollout.devices_per_replica != 1:
        yield (
            f"{path}: tensor_model_parallel_size x data_parallel_size x pipeline_model_parallel_size is "
            f"{rollout.devices_per_replica}, but the embedded engine runs one replica per device. "
            f"Set them to 1, or set {path}.name to vllm or sglang."
        )
    elif pool:
        try:
            replicas_per_node(rollout, path, pool)
        except LockstepError as error:
            yield str(error)
    if rollout.name == "embedded" and rollout.quantization:
        yield f"{path}.quantization is for vllm and sglang. Remove it, or set {path}.name."
    for name in UNSUPPORTED:
        if name in changed:
            yield f"{path}.{name} is not supported: {UNSUPPORTED[name]}. Remove it."
    if rollout.mtp and (rollout.mtp.get("enable") or rollout.mtp.get("enable_rollout")):
        yield f"{path}.mtp is not supported: there is no speculative decoding. Use null."
    for name in changed_keys(rollout.disaggregation, DisaggregationConfig()):
        yield f"{path}.disaggregation.{name} is not supported: every server prefills and decodes. Remove it."
    if rollout.name == "sglang" and rollout.repetition_penalty > 2:
        yield f"{path}.repetition_penalty must be at most 2 on sglang."
    yield from _sampling_problems(rollout, path, rollout.name)


def policy_engine_problems(rollout: RolloutConfig, path: str, pool: PoolShape | None) -> Iterator[str]:
    yield from engine_problems(rollout, path, pool)
    yield from _sampling_problems(rollout.val_kwargs, f"{path}.val_kwargs", rollout.name)
    if rollout.replay_top_p and rollout.name == "vllm":
        yield f"{path}.replay_top_p is not supported on vllm. Use sglang or embedded, or sample with top_p=1."
    if rollout.replay_top_p and rollout.name == "sglang" and not 0 < rollout.top_k <= 4096:
        yield f"{path}.replay_top_p needs a {path}.top_k from 1 to 4096 on sglang, which returns no larger sets."
    if rollout.name == "embedded" and rollout.dtype != "auto":
        yield f"{path}.dtype is for vllm and sglang. The embedded engine follows trainer.precision."
    if rollout.name == "sglang" and rollout.quantization:
        yield f"{path}.quantization is not supported on sglang, whose quantized layers cannot take new weights."


def _sampling_problems(sampling: SamplingConfig, path: str, engine: str) -> Iterator[str]:
    if sampling.do_sample and sampling.temperature == 0:
        yield f"{path}.do_sample is true, but {path}.temperature is 0, which is greedy. Set a temperature."
    if engine == "vllm" and 0 < sampling.sampling_temperature < 0.01:
        yield f"{path}.temperature must be 0 or at least 0.01 on vllm, which would quietly raise it."
