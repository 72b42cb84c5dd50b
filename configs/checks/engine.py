"""Checks on a `rollout` section, the policy's or a reward model's."""

from collections.abc import Iterator

from configs.errors import LockstepError
from configs.replicas import PoolShape, replicas_per_node
from configs.schema import RolloutConfig, SamplingConfig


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
            replicas_per_node(rollout, path, pool)
        except LockstepError as error:
            yield str(error)
    if rollout.name == "embedded" and rollout.quantization:
        yield f"{path}.quantization is for vllm and sglang. Remove it, or set {path}.name."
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
    if rollout.name == "sglang" and rollout.quantization:
        yield f"{path}.quantization is not supported on sglang, whose quantized layers cannot take new weights."


def _sampling_problems(sampling: SamplingConfig, path: str, engine: str) -> Iterator[str]:
    if engine == "vllm" and 0 < sampling.sampling_temperature < 0.01:
        yield f"{path}.temperature must be 0 or at least 0.01 on vllm, which would quietly raise it."
