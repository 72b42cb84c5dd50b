"""Which settings shape what a run learns. A key that is not listed here does."""

from collections.abc import Mapping
from typing import Any

from configs.keys import KEYS
from configs.leaves import leaves_of, matches
from configs.sections import CRITIC, MODEL, ROLLOUT, TEACHERS
from trainer.checkpoints.manifest import Manifest

_OF_THE_TRAINER = ("trainer.seed", "trainer.precision", "trainer.critic_warmup")  # Its others only run, log or limit.
_COMPARED_BY_CONTENT = (
    "data.train_files",
    "data.prepare",
    f"{MODEL}.path",
    f"{MODEL}.prepare",
    f"{CRITIC}.model.path",
    "*.lora_adapter_path",
)
_OF_VALIDATION = ("data.val_*", f"{ROLLOUT}.val_kwargs.*", "reward.validation_accuracy")
_OF_THE_LAYOUT = (
    "*.nnodes",
    "*_per_node",
    "*.enable_resource_pool",
    "*_parallel_size",
    "*.fsdp*",
    "*.num_workers",
    "*.num_replicas",
)
_OF_SPEED_AND_MEMORY = (
    "*_per_gpu",
    "*use_dynamic_bsz",
    "*.enable_gradient_checkpointing",
    "*.recomputed_layers",
    "*.enable_activation_offload",
    "*.use_remove_padding",
    "*.share_prefixes",
    "*.gpu_memory_utilization",
    "*.free_cache_engine",
    "*.enforce_eager",
    "*.enable_prefix_caching",
    "*.enable_chunked_prefill",
    "*.max_num_seqs",
    "*.max_num_batched_tokens",
    "*.max_concurrent*",
    "*.checkpoint_engine.*",
)
_OF_CHECKS_AND_LOGS = (
    "*.checkpoint.*",
    "*.nccl_timeout",
    "*.server_timeout",
    "*.server_python",
    "*.gateway_host",
    "*.disable_log_stats",
    "*.max_log_prob_gap",
    "*_failure_ratio",
    "*.overlong_buffer_cfg.log",
    "reward.trial_rows",
)
_WITHOUT_EFFECT = (*_COMPARED_BY_CONTENT, *_OF_VALIDATION, *_OF_THE_LAYOUT, *_OF_SPEED_AND_MEMORY, *_OF_CHECKS_AND_LOGS)
# By the key's last part: the default in format 1, and today's. The same command gives both.
_NEW_DEFAULTS = {
    "turn_rewards": ("ignore", "auto"),
    "max_tool_response_length": (256, None),
    "truncation": ("auto", "error"),
}


def training_changes(saved: Manifest, now: Mapping[str, Any]) -> list[str]:
    old = _shaping(saved.settings)
    new = _shaping(now)
    changes = []
    for key in old | new:
        is_of_a_later_release = key in KEYS and key not in old
        has_new_default = not saved.origin and _NEW_DEFAULTS.get(key.rpartition(".")[2]) == (old.get(key), new.get(key))
        if old.get(key) != new.get(key) and not (is_of_a_later_release or has_new_default):
            changes.append(f"{key}: {old.get(key)!r:.200} -> {new.get(key)!r:.200}")
    return changes


def _shaping(settings: Mapping[str, Any]) -> dict[str, Any]:
    leaves = leaves_of(settings)
    if leaves.get(f"{MODEL}.tokenizer_path") == leaves.get(f"{MODEL}.path"):  # It moves with the model.
        leaves[f"{MODEL}.tokenizer_path"] = None
    return {key: value for key, value in leaves.items() if _shapes_training(key)}


def _shapes_training(key: str) -> bool:
    if key.startswith(("trainer.", "ray_kwargs.")):
        return key in _OF_THE_TRAINER
    if key not in KEYS and not key.startswith(TEACHERS):  # It is in a mapping of the user's own, whatever its name.
        return True
    return not matches(key, _WITHOUT_EFFECT)
