"""The shape of each trained model and of its adapter, which a resume cannot change."""

from collections.abc import Mapping, Sequence
from typing import Any

from configs.roles import RoleSpec
from configs.schema import ModelConfig
from workers.model.family import family_of

_SHAPE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_experts",
    "num_local_experts",
    "tie_word_embeddings",
)


def architectures_of(roles: Sequence[RoleSpec], model_configs: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Of the roles that train. `model_configs` and the result are by the role's name."""

    def described(role: RoleSpec) -> dict[str, Any]:
        family = family_of(model_configs[role.name])
        shape = {name: getattr(family.text_config, name, None) for name in _SHAPE} | _adapter_shape(role.model)
        return shape | _tower_shape(role.model) if family.vision else shape

    return {role.name: described(role) for role in roles if role.trains and role.name in model_configs}


def _tower_shape(settings: ModelConfig) -> dict[str, Any]:
    """They decide which weights a checkpoint has."""
    if not settings.use_images:
        return {"use_images": False}
    return {"use_images": True, "freeze_vision_tower": settings.freeze_vision_tower}


def _adapter_shape(settings: ModelConfig) -> dict[str, Any]:
    if settings.lora_adapter_path:
        return {"lora_rank": "its adapter's"}
    if not settings.lora_rank:
        return {"lora_rank": 0}
    return {
        "lora_rank": settings.lora_rank,
        "lora_alpha": settings.lora_alpha,
        "target_modules": _in_any_order(settings.target_modules),
        "exclude_modules": _in_any_order(settings.exclude_modules),
    }


def _in_any_order(names: str | Sequence[str] | None) -> str:
    return names if isinstance(names, str) else ",".join(sorted(names or ()))
