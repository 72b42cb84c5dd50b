"""What to change when a phase will not fit. Each change is tried on the estimate, and none alters the update."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from configs.errors import summarize
from configs.schema import Config
from configs.sections import ACTOR, CRITIC, MODEL, REFERENCE, ROLLOUT, TOKEN_BUDGET_KEYS
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.inputs import Inputs
from trainer.preflight.memory import Phase, Workload, estimate
from trainer.preflight.shapes import ModelShape
from workers.model.files import load_model_config

logger = logging.getLogger("lockstep")

_OFFLOADS = [
    f"{REFERENCE}.fsdp_config.param_offload",
    "critic.fsdp.optimizer_offload",
    f"{ACTOR}.fsdp_config.optimizer_offload",
    "critic.fsdp.param_offload",
    f"{ACTOR}.fsdp_config.param_offload",
]


def workload_of(config: Config, inputs: Inputs) -> Workload | None:
    """None for a model whose shape cannot be read. That is no reason to stop a run."""
    trusts = config.actor_rollout_ref.model.trust_remote_code or config.critic.model.trust_remote_code
    try:
        shapes = {section: ModelShape.of(own, trusts) for section, own in inputs.model_configs.items()}
        for key, spec in inputs.reward.models.items():
            shapes[key] = ModelShape.of(load_model_config(spec.config.model, key), spec.config.trust_remote_code)
    except Exception as error:
        logger.info("There is no memory estimate for this model. %s", summarize(error))
        return None
    limit = inputs.renderer.format.max_length
    lengths = np.concatenate(list(inputs.prompt_lengths.values()))
    lengths = lengths[lengths <= limit] if config.data.filter_overlong_prompts else lengths.clip(max=limit)
    return Workload(shapes, float(lengths.mean()), int(lengths.max()), inputs.train_plan.context_length)


def shortfalls(config: Config, workload: Workload, hardware: Hardware) -> Iterator[str]:
    for index, phase in enumerate(estimate(config, workload, hardware)):
        if phase.bytes <= hardware.memory:
            continue
        changed = config
        changes: dict[str, Any] = {}
        needed = phase.bytes
        for key, values in _remedies(config, phase):
            for value in values if needed > hardware.memory else ():
                if not _is_usable(trial := _with(changed, key, value), hardware):
                    continue
                if (now := estimate(trial, workload, hardware)[index].bytes) < 0.99 * needed:
                    changed, changes[key], needed = trial, value, now
                if needed <= hardware.memory:
                    break
        overrides = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        if needed <= hardware.memory:
            advice = f"It would take {_gib(needed)} with: {overrides}"
        else:
            advice = "Use more devices (trainer.nnodes, trainer.n_gpus_per_node), shorter sequences, or LoRA."
            if changes:
                advice += f" It would still take {_gib(needed)} with: {overrides}"
        problem = f"needs about {_gib(phase.bytes)}, and a device has {_gib(hardware.memory)}"
        if math.isinf(phase.bytes):
            problem = "has a server whose gpu_memory_utilization does not hold its weights and one sequence"
        yield f"The {phase.name} {problem}. {advice}"


def _remedies(config: Config, phase: Phase) -> Iterator[tuple[str, Sequence[Any]]]:
    """The cheapest first."""

    def halves(key: str) -> tuple[str, list[int]]:
        value = attrgetter(key)(config) or 1
        return key, [value >> times for times in range(1, value.bit_length())]

    if phase.name.startswith("weight sync"):
        yield f"{ROLLOUT}.free_cache_engine", [True]
        yield f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes", [1024, 512, 256, 128]
        if config.actor_rollout_ref.rollout.name != "embedded":
            yield f"{ROLLOUT}.tensor_model_parallel_size", [2, 4, 8]
    elif phase.section in TOKEN_BUDGET_KEYS:
        model = "critic.model" if phase.section == CRITIC else MODEL
        yield f"{model}.enable_gradient_checkpointing", [True]
        yield f"{ROLLOUT}.free_cache_engine", [True]
        yield halves(TOKEN_BUDGET_KEYS[phase.section])
        yield halves(TOKEN_BUDGET_KEYS[phase.section].replace("max_token_len", "micro_batch_size"))
    elif phase.section == ROLLOUT:
        yield halves(f"{ROLLOUT}.max_num_seqs")
        if math.isinf(phase.bytes):
            yield f"{ROLLOUT}.tensor_model_parallel_size", [2, 4, 8]
        yield f"{ROLLOUT}.gpu_memory_utilization", [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]
    yield from ((key, [True]) for key in _OFFLOADS)


def _is_usable(config: Config, hardware: Hardware) -> bool:
    return config.actor_rollout_ref.rollout.devices_per_replica <= hardware.pool_of(config, ROLLOUT).devices_per_node


def _with(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return dataclasses.replace(section, **{name: _with(getattr(section, name), rest, value) if rest else value})


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
