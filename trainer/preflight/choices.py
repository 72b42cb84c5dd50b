"""What the plan chooses where the config leaves it open: how much memory each role spends to save traffic."""

import dataclasses
from collections.abc import Iterator

from configs.roles import RoleSpec, roles_of, sharded_roles
from configs.schema import Config, ShardingConfig
from trainer.preflight.hardware import Hardware
from trainer.preflight.memory import Phase, Workload, estimate

_USABLE_SHARE = 0.85  # Of a device's memory. The rest is for what the estimate misses.


def chosen_roles(config: Config, workload: Workload, hardware: Hardware) -> list[RoleSpec]:
    """Weights come first: they save as much traffic as gradients do, for half the memory."""
    roles = roles_of(config)
    for role in sharded_roles(config):
        for key in _open_keys(role):
            trial = [_turned_on(each, key) if _holder_of(each) == role.name else each for each in roles]
            before, after = (pass_of(role, estimate(config, workload, hardware, each)) for each in (roles, trial))
            if before and after and after.cost < before.cost and after.bytes <= _USABLE_SHARE * hardware.memory:
                roles = trial
    return roles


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


def pass_of(role: RoleSpec, phases: list[Phase]) -> Phase | None:
    """A run that only evaluates has none."""
    return next((phase for phase in phases if phase.kind == "pass" and phase.role.name == role.name), None)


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
