"""Whether a role's model has the experts that its settings speak of. It needs only the model's config."""

from collections.abc import Iterator
from typing import Any

from configs.errors import Problems
from configs.roles import RoleSpec
from configs.sections import ACTOR
from workers.model.family import family_of
from workers.model.loading import blank_model


def check_experts(role: RoleSpec, model_config: Any) -> None:
    problems = list(_problems(role, model_config))
    if problems:
        raise Problems(problems)


def _keys_that_need_experts(role: RoleSpec) -> Iterator[str]:
    """The layout's own check covers a dense model."""
    if role.routing_replay != "disabled":
        yield f"{ACTOR}.router_replay.mode"
    if role.update and role.update.moe_aux_loss_coeff:
        yield f"{role.section}.moe_aux_loss_coeff"
    if role.update and role.update.moe_z_loss_coeff:
        yield f"{role.section}.moe_z_loss_coeff"
    if role.update and role.model.freeze_moe_router:
        yield f"{role.model_section}.freeze_moe_router"


def _problems(role: RoleSpec, model_config: Any) -> Iterator[str]:
    family = family_of(model_config)
    keys = list(_keys_that_need_experts(role))
    if not family.expert_sizes:
        yield from (f"{key} is set, but {role.model.path} has no experts. Remove it." for key in keys)
        return
    splitting = f"{role.section}.expert_model_parallel_size"
    if role.layout.expert > 1:
        keys.append(splitting)
    if not keys:
        return
    blocks = family.expert_blocks(blank_model(model_config, role.model))
    kind = family.text_config.model_type
    if not blocks:
        yield from (
            f"{key} is set, but the experts of this {kind} model are of no known kind. Remove it." for key in keys
        )
    if role.layout.expert > 1 and not all(block.can_be_split for block in blocks):
        yield f"{splitting}: the experts of {kind} share some weights, so they cannot be split. Set it to 1."
    if role.routing_replay != "disabled" and not all(block.can_be_replayed for block in blocks):
        yield f"{ACTOR}.router_replay.mode: the routers of {kind} cannot be given their choice. Set it to disabled."
