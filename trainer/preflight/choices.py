"""What the plan chooses where the config leaves it open: how much memory each role spends to save traffic."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from configs.roles import RoleSpec, sharded_roles
from configs.schema import Config, ShardingConfig
from trainer.preflight.hardware import Hardware
from trainer.preflight.memory import Phase, Workload, estimate

_USABLE_SHARE = 0.85  # Of a device's memory. The rest is for what the estimate misses.


def with_choices(config: Config, workload: Workload, hardware: Hardware) -> Config:
    """Weights come first: they save as much traffic as gradients do, for half the memory."""
    for role in sharded_roles(config):
        for key in _open_keys(role):
            trial = with_setting(config, key, True)
            before, after = (pass_of(role, estimate(each, workload, hardware)) for each in (config, trial))
            if before and after and after.cost < before.cost and after.bytes <= _USABLE_SHARE * hardware.memory:
                config = trial
    return config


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


def with_setting(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    if rest:
        value = with_setting(getattr(section, name), rest, value)
    return dataclasses.replace(section, **{name: value})


def _open_keys(role: RoleSpec) -> Iterator[str]:
    sharding = role.sharding
    if sharding.keep_gathered is None:
        yield f"{role.sharding_section}.keep_gathered"
    # In bf16 the micro-batches' gradients would also add up in bf16.
    if isinstance(sharding, ShardingConfig) and sharding.reduce_once is None and sharding.reduce_dtype == "fp32":
        yield f"{role.sharding_section}.reduce_once"
