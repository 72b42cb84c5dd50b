"""Whether a server's sizes suit a model, from the model's config alone."""

from typing import Any

from configs.errors import LockstepError
from configs.schema import RolloutConfig
from workers.model.family import ModelFamily, family_of


def check_split_heads(rollout: RolloutConfig, section: str, model_config: Any) -> None:
    """A server would refuse the same, but only after its start on every node."""
    size = rollout.tensor_model_parallel_size
    family = family_of(model_config)
    if rollout.name == "embedded" or _splits(family, size):
        return
    nearest = max(each for each in range(1, size) if _splits(family, each))
    raise LockstepError(
        f"{section}.tensor_model_parallel_size={size} cannot split the model's {family.heads} attention heads and "
        f"{family.key_heads} key-value heads. Set it to {nearest}. pipeline_model_parallel_size can add devices."
    )


def _splits(family: ModelFamily, size: int) -> bool:
    """Unlike the trainer, a server copies key-value heads if it has more ranks than those."""
    return family.heads % size == 0 and (family.key_heads % size == 0 or size % family.key_heads == 0)
