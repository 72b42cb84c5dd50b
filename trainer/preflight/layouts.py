"""For a run that will not fit: the layouts that would, with the least traffic first."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from configs.roles import roles_of, sharded_roles
from configs.schema import Config, Layout
from trainer.preflight.choices import with_choices, with_setting
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.memory import Phase, Workload, estimate
from trainer.preflight.shortfalls import as_overrides, try_remedies
from workers.parallel.layout_check import working_layouts

_SHOWN = 3
_LEAST_BUDGET = 2048  # Smaller passes leave a GPU waiting for its host.
_MOST_IDLE = 0.2  # A pipeline that idles for longer comes after every other layout.
_KEYS = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "context": "ulysses_sequence_parallel_size",
    "expert": "expert_model_parallel_size",
}

Changes = dict[str, Any]


@dataclass(frozen=True)
class Suggestion:
    changes: Changes
    phases: list[Phase]

    @property
    def order(self) -> tuple[bool, float]:
        idle = max((phase.passes.idle_share for phase in self.phases if phase.passes), default=0)
        return idle > _MOST_IDLE, sum(phase.cost for phase in self.phases)


def layout_advice(
    config: Config, workload: Workload, hardware: Hardware, model_configs: Mapping[str, Any]
) -> Iterator[str]:
    suggestions = suggest_layouts(config, workload, hardware, model_configs)
    if not suggestions:
        yield "No layout fits on these devices."
        return
    yield "These layouts fit, with the least traffic first. Add one's overrides to the command:"
    for suggestion in suggestions:
        peak = max(phase.bytes for phase in suggestion.phases)
        passes = suggestion.phases[-1].passes  # The actor's update.
        assert passes
        idle = f", idle for {passes.idle_share:.0%} of it" if passes.dims.pipeline > 1 else ""
        yield f"{passes.dims}: {peak / GIB:.1f} GiB; {passes.traffic} in the actor's update{idle}"
        yield f"  {as_overrides(suggestion.changes)}"


def suggest_layouts(
    config: Config, workload: Workload, hardware: Hardware, model_configs: Mapping[str, Any]
) -> list[Suggestion]:
    """All roles get the same layout. Offloading is slow, so it comes only where too few fit without it."""
    for_engines = _engines_remedies(config, workload, hardware)
    layouts = _common_layouts(config, hardware, model_configs)
    found: dict[Layout, Suggestion] = {}
    for offloads in _offloads(config):
        fitting = {}
        for layout in layouts:
            settings = for_engines | _layout_settings(config, layout) | offloads
            tried = (_tried(config, settings | budgets, workload, hardware) for budgets in _budgets(config))
            if best := min(filter(None, tried), key=attrgetter("order"), default=None):
                fitting[layout] = best
        for layout in sorted(fitting, key=lambda layout: fitting[layout].order):
            found.setdefault(layout, fitting[layout])
        if len(found) >= _SHOWN:
            break
    return sorted(list(found.values())[:_SHOWN], key=attrgetter("order"))


def _tried(config: Config, settings: Changes, workload: Workload, hardware: Hardware) -> Suggestion | None:
    changed = _with_all(config, settings)
    if any(phase.bytes > hardware.memory for phase in estimate(changed, workload, hardware)):
        return None
    # One role's key may follow another's, so where one changes they are all given.
    changing = {_kind(key) for key, value in settings.items() if attrgetter(key)(config) != value}
    changes = {key: value for key, value in settings.items() if _kind(key) in changing}
    return Suggestion(changes, estimate(with_choices(changed, workload, hardware), workload, hardware))


def _kind(key: str) -> str:
    return key.rpartition(".")[2].removeprefix("ppo_").removeprefix("log_prob_")


def _with_all(config: Config, settings: Changes) -> Config:
    return functools.reduce(lambda changed, item: with_setting(changed, *item), settings.items(), config)


def _engines_remedies(config: Config, workload: Workload, hardware: Hardware) -> Changes:
    """For the phases that no layout of the trainer helps."""
    changes: Changes = {}
    for kind in ("generation", "scoring", "sync"):
        for phase in estimate(_with_all(config, changes), workload, hardware):
            if phase.kind == kind and phase.bytes > hardware.memory:
                changes |= try_remedies(_with_all(config, changes), workload, hardware, phase)[0]
    return changes


def _common_layouts(config: Config, hardware: Hardware, model_configs: Mapping[str, Any]) -> list[Layout]:
    by_role = []
    for role in sharded_roles(config):
        pool = hardware.pool_of(role)
        working = working_layouts(model_configs[role.name], pool, pool.size)
        by_role.append({each for each in working if each.context == 1 or role.model.use_remove_padding})
    return sorted(set.intersection(*by_role))


def _layout_settings(config: Config, layout: Layout) -> Changes:
    settings: Changes = {}
    for role in sharded_roles(config):
        settings |= {f"{role.section}.{key}": getattr(layout, size) for size, key in _KEYS.items()}
        settings[f"{role.sharding_section}.fsdp_size"] = -1
        if role.trains:
            settings[f"{role.model_section}.enable_gradient_checkpointing"] = True
    return settings


def _budgets(config: Config) -> Iterator[Changes]:
    """As they are, and then with the largest halved again and again."""
    budgets = {role.budget_key: role.limits.tokens for role in roles_of(config) if role.limits.tokens}
    most = max(budgets.values(), default=0)
    yield dict(budgets)
    while (most := most // 2) >= _LEAST_BUDGET:
        yield {key: min(budget, most) for key, budget in budgets.items()}


def _offloads(config: Config) -> Iterator[Changes]:
    roles = sharded_roles(config)
    trained = [role for role in roles if role.trains]
    yield {}
    of_state = {f"{role.sharding_section}.param_offload": True for role in roles}
    of_state |= {f"{role.sharding_section}.optimizer_offload": True for role in trained}
    yield of_state
    yield of_state | {f"{role.model_section}.enable_activation_offload": True for role in trained}
