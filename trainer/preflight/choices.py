"""What the plan chooses where the config leaves it open: how much memory each role spends to save traffic and work."""

import bisect
import dataclasses
import math
from collections.abc import Iterator

from configs.roles import RoleSpec, roles_of, sharded_roles
from configs.schema import Config, ShardingConfig
from trainer.preflight.hardware import Hardware
from trainer.preflight.memory import Phase, Workload, estimate

_USABLE_SHARE = 0.85  # Of a device's memory. The rest is for what the estimate misses.
_USABLE_SHARE_OF_A_HOST = 0.5  # The driver, the agents and the scorers live there too.


def chosen_roles(config: Config, workload: Workload, hardware: Hardware) -> list[RoleSpec]:
    """Weights come first: they save as much traffic as gradients do, for half the memory. Activations are last."""
    roles = roles_of(config)
    for role in sharded_roles(config):
        for key in _open_keys(role):
            trial = [_turned_on(each, key) if _holder_of(each) == role.name else each for each in roles]
            before, after = (pass_of(role, estimate(config, workload, hardware, each)) for each in (roles, trial))
            if before and after and after.cost < before.cost and after.bytes <= _USABLE_SHARE * hardware.memory:
                roles = trial
    return [_with_least_recomputation(role, roles, config, workload, hardware) for role in roles]


def chosen_phases(config: Config, workload: Workload, hardware: Hardware) -> list[Phase]:
    return estimate(config, workload, hardware, chosen_roles(config, workload, hardware))


def described(role: RoleSpec) -> str:
    """How it gathers and reduces, once the choices are made."""
    sharding = role.sharding
    words = "keeps its weights gathered" if sharding.keep_gathered else "gathers its weights for each micro-batch"
    if isinstance(sharding, ShardingConfig):
        often = "once per update" if sharding.reduce_once else "for each micro-batch"
        words += f", and reduces its gradients {often} in {sharding.reduce_dtype}"
    return words


def recomputation_of(role: RoleSpec, workload: Workload) -> str:
    layers = _stage_layers(role, workload)
    where = " on each stage" if role.layout.pipeline > 1 else ""
    return f"recomputes {role.model.recomputed_of(layers)} of {layers} layers{where}"


def pass_of(role: RoleSpec, phases: list[Phase]) -> Phase | None:
    """A run that only evaluates has none."""
    return next((phase for phase in phases if phase.kind == "pass" and phase.role.name == role.name), None)


def _with_least_recomputation(
    role: RoleSpec, roles: list[RoleSpec], config: Config, workload: Workload, hardware: Hardware
) -> RoleSpec:
    """Activations last only as long as a pass, so one role's choice takes nothing from another's."""
    model = role.model
    is_open = role.trains and model.enable_gradient_checkpointing and model.recomputed_layers is None
    # Offloaded activations would seem to be free, and yet each would travel to the host and back.
    if not is_open or model.enable_activation_offload:
        return role
    share = _USABLE_SHARE_OF_A_HOST if hardware.device_type == "cpu" else _USABLE_SHARE
    room = share * min(hardware.memory, hardware.free)

    def recomputing(count: int) -> RoleSpec:
        return dataclasses.replace(role, model=dataclasses.replace(model, recomputed_layers=count))

    def fits(count: int) -> bool:
        trial = [recomputing(count) if each is role else each for each in roles]
        update = pass_of(role, estimate(config, workload, hardware, trial))
        return update is not None and update.bytes + update.margin <= room

    layers = _stage_layers(role, workload)
    least = bisect.bisect_left(range(layers), True, key=fits)
    return recomputing(least) if least < layers else role


def _stage_layers(role: RoleSpec, workload: Workload) -> int:
    return math.ceil(workload.shapes[role.name].layers / role.layout.pipeline)


def _holder_of(role: RoleSpec) -> str:
    return "actor" if role.held_by == "actor" else role.name


def _turned_on(role: RoleSpec, key: str) -> RoleSpec:
    return dataclasses.replace(role, sharding=dataclasses.replace(role.sharding, **{key: True}))


def _open_keys(role: RoleSpec) -> Iterator[str]:
    sharding = role.sharding
    if sharding.keep_gathered is None:
        yield "keep_gathered"
    # In bf16 the micro-batches' gradients would also add up in bf16.
    if isinstance(sharding, ShardingConfig) and sharding.reduce_once is None and sharding.reduce_dtype == "fp32":
        yield "reduce_once"
