"""What to change when a phase will not fit. Each change is tried on the estimate, and none alters the update."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from configs.errors import summarize
from configs.replicas import misfit
from configs.roles import engines_of, roles_of, sharded_roles
from configs.schema import Config
from configs.schema.setting import setting_at, with_setting
from configs.sections import ACTOR, CRITIC, ROLLOUT
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.inputs import Inputs
from trainer.preflight.memory import Phase, Workload, estimate
from trainer.preflight.shapes import ModelShape
from workers.model.files import load_model_config

logger = logging.getLogger("lockstep")

_OFFLOADS = [
    f"{CRITIC}.fsdp.optimizer_offload",
    f"{ACTOR}.fsdp_config.optimizer_offload",
    f"{CRITIC}.fsdp.param_offload",
    f"{ACTOR}.fsdp_config.param_offload",
]


def workload_of(config: Config, inputs: Inputs) -> Workload | None:
    """None for a model whose shape cannot be read. That is no reason to stop a run."""
    shapes = {}
    try:
        for role in roles_of(config):
            if role.held_by == "shards":
                shapes[role.name] = ModelShape.of(inputs.model_configs[role.name], role.model)
            elif role.held_by == "engine":
                model_config = load_model_config(role.model, role.path_key)
                shapes[role.name] = ModelShape.of(model_config, role.model)
    except Exception as error:
        logger.info("There is no memory estimate for this model. %s", summarize(error))
        return None
    limit = inputs.renderer.format.max_length
    lengths = np.concatenate(list(inputs.prompt_lengths.values()))
    lengths = lengths[lengths <= limit] if config.data.filter_overlong_prompts else lengths.clip(max=limit)
    rows = inputs.train_rows or inputs.val_rows
    in_images = sum(inputs.image_tokens(rows)) / len(rows)
    return Workload(shapes, float(lengths.mean()), int(lengths.max()), inputs.train_plan.context_length, in_images)


def shortfalls(
    config: Config, workload: Workload, hardware: Hardware, spellings: Mapping[str, str] = {}
) -> Iterator[str]:
    for phase in estimate(config, workload, hardware):
        if phase.bytes <= hardware.memory:
            continue
        if math.isinf(phase.bytes):
            problem = "has a server whose gpu_memory_utilization does not hold its weights and one sequence"
        else:
            problem = f"needs about {_gib(phase.bytes)}, and a device has {_gib(hardware.memory)}"
        changes, needed = try_remedies(config, workload, hardware, phase)
        yield f"The {phase.name} {problem}. {_advice(as_overrides(changes, spellings), needed, hardware)}"


def as_overrides(changes: dict[str, Any], spellings: Mapping[str, str]) -> str:
    return " ".join(f"{spellings.get(key, key)}={str(value).lower()}" for key, value in changes.items())


def _advice(overrides: str, needed: float, hardware: Hardware) -> str:
    if needed <= hardware.memory:
        return f"It would take as little as {_gib(needed)} with: {overrides}"
    if math.isinf(needed):
        return "Raise the server's share together with its TP or its PP. A replica may take several whole nodes."
    advice = "Use more devices (trainer.nnodes, trainer.n_gpus_per_node), shorter sequences, or LoRA."
    if overrides:
        advice += f" It would still take {_gib(needed)} with: {overrides}"
    return advice


def try_remedies(config: Config, workload: Workload, hardware: Hardware, phase: Phase) -> tuple[dict[str, Any], float]:
    """The changes that help, until the phase fits, and the bytes that it needs with them."""
    changed = config
    changes: dict[str, Any] = {}
    needed = phase.bytes
    for key, values in _remedies(config, phase, workload):
        for value in values:
            trial = with_setting(changed, key, value)
            if not _is_usable(trial, hardware):
                continue
            [now] = [each.bytes for each in estimate(trial, workload, hardware) if each.name == phase.name]
            if now < 0.99 * needed:
                changed = trial
                changes[key] = value
                needed = now
            if needed <= hardware.memory:
                return changes, needed
    return changes, needed


def _remedies(config: Config, phase: Phase, workload: Workload) -> Iterator[tuple[str, Sequence[Any]]]:
    """The cheapest first."""

    def halves(key: str) -> tuple[str, list[int]]:
        value = setting_at(config, key) or 1
        return key, [value >> times for times in range(1, value.bit_length())]

    server_sizes = [size for size in (2, 4, 8, 16, 32, 64) if workload.shapes["actor"].heads % size == 0]
    if phase.kind == "sync":
        yield f"{ROLLOUT}.free_cache_engine", [True]
        yield f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes", [1024, 512, 256, 128]
        if config.actor_rollout_ref.rollout.name != "embedded":
            yield f"{ROLLOUT}.tensor_model_parallel_size", server_sizes
    elif phase.kind == "pass":
        if phase.role.trains:
            yield f"{phase.role.model_section}.enable_gradient_checkpointing", [True]
            yield f"{phase.role.model_section}.recomputed_layers", [workload.shapes[phase.role.name].layers]
        yield f"{ROLLOUT}.free_cache_engine", [True]
        if phase.role.held_by == "shards":
            yield f"{phase.role.sharding_section}.keep_gathered", [False]
            if phase.role.trains:
                yield f"{phase.role.sharding_section}.reduce_once", [False]
            yield f"{phase.role.section}.expert_model_parallel_size", _larger_expert_sizes(phase, workload)
        yield halves(phase.role.budget_key)
        yield halves(phase.role.budget_key.replace("max_token_len", "micro_batch_size"))
    elif phase.kind == "generation":
        yield halves(f"{ROLLOUT}.max_num_seqs")
        if math.isinf(phase.bytes):
            yield f"{ROLLOUT}.tensor_model_parallel_size", server_sizes
        yield f"{ROLLOUT}.gpu_memory_utilization", [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]
    elif phase.kind == "scoring" and phase.role.engine and math.isinf(phase.bytes):
        yield f"{phase.role.engine.section}.gpu_memory_utilization", [0.5, 0.6, 0.7, 0.8, 0.9]
    frozen = [role for role in sharded_roles(config) if not role.trains]
    yield from ((f"{role.sharding_section}.param_offload", [True]) for role in frozen)
    yield from ((key, [True]) for key in _OFFLOADS)
    if phase.kind == "pass" and phase.role.trains:
        yield f"{phase.role.model_section}.enable_activation_offload", [True]
        yield f"{phase.role.sharding_section}.optimizer_streaming", [True]


def _larger_expert_sizes(phase: Phase, workload: Workload) -> list[int]:
    """Those that divide the experts, and whose groups stay within a node."""
    layout = phase.role.layout
    experts = workload.shapes[phase.role.name].experts or 1
    common = math.gcd(experts, phase.pool.size // layout.pipeline, phase.pool.devices_per_node)
    return [size for size in range(layout.expert + 1, common + 1) if common % size == 0]


def _is_usable(config: Config, hardware: Hardware) -> bool:
    engines = engines_of(config)
    return not any(misfit(each.config, hardware.pool_of(each)) for each in engines)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
