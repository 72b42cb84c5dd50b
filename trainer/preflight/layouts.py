"""For a run that will not fit: the layouts that would, with the least traffic first."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from configs.replicas import PoolShape
from configs.roles import RoleSpec, roles_of, sharded_roles
from configs.schema import Config, Layout
from configs.schema.setting import setting_at, with_setting
from trainer.preflight.choices import chosen_phases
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

Settings = dict[str, Any]  # By key.


@dataclass(frozen=True)
class LayoutSearch:
    config: Config
    workload: Workload
    hardware: Hardware
    model_configs: Mapping[str, Any]  # By the role's name.

    def advice(self, spellings: Mapping[str, str]) -> Iterator[str]:
        found = self._fitting()
        if not found:
            yield "No layout fits on these devices."
            return
        yield "These layouts fit, with the least traffic first. Add one's overrides to the command:"
        for settings in found:
            phases = self._chosen_phases(settings)
            peak = max(phase.bytes for phase in phases)
            passes = phases[-1].passes  # The actor's update.
            assert passes
            idle = f", idle for {passes.idle_share:.0%} of it" if passes.dims.pipeline > 1 else ""
            yield f"{passes.dims}: {peak / GIB:.1f} GiB; {passes.traffic} in the actor's update{idle}"
            yield f"  {as_overrides(self._changes(settings), spellings)}"

    def _fitting(self) -> list[Settings]:
        """They differ on the trainer's pool. Each other pool gets its best."""
        pools = dict.fromkeys(self.hardware.pool_of(role) for role in sharded_roles(self.config))
        remedies = self._engines_remedies()
        common = dict(remedies)
        for pool in pools.keys() - {self.hardware.pool}:
            common |= next(iter(self._best_on(pool, remedies)), {})
        found = [each for each in self._best_on(self.hardware.pool, common) if self._fits(each)]
        return sorted((self._without_needless(each, remedies) for each in found), key=self._order)

    def _best_on(self, pool: PoolShape, given: Settings) -> list[Settings]:
        """Its roles get one layout. Offloading is slow, so it comes only where too few fit without it."""
        roles = [role for role in roles_of(self.config) if self.hardware.pool_of(role) == pool]
        sharded = [role for role in roles if role.held_by == "shards"]
        layouts = sorted(set.intersection(*(self._layouts_of(role, pool) for role in sharded)))
        found: dict[Layout, Settings] = {}
        for offloads in _offloads(sharded):
            fitting = {}
            for layout in layouts:
                tried = [given | _layout_settings(sharded, layout) | offloads | each for each in _budgets(roles)]
                if best := min((each for each in tried if self._fits(each, pool)), key=self._order, default=None):
                    fitting[layout] = best
            for layout in sorted(fitting, key=lambda layout: self._order(fitting[layout])):
                found.setdefault(layout, fitting[layout])
            if len(found) >= _SHOWN:
                break
        return list(found.values())[:_SHOWN]

    def _layouts_of(self, role: RoleSpec, pool: PoolShape) -> set[Layout]:
        working = working_layouts(self.model_configs[role.name], pool, pool.size)
        return {layout for layout in working if layout.context == 1 or role.model.use_remove_padding}

    def _engines_remedies(self) -> Settings:
        """For the phases that are too large even with the roles sharded over all ranks."""
        settings: Settings = {f"{role.sharding_section}.fsdp_size": -1 for role in sharded_roles(self.config)}
        remedies: Settings = {}
        for kind in ("generation", "scoring", "sync"):
            config = self._with(settings | remedies)
            for phase in estimate(config, self.workload, self.hardware):
                if phase.kind == kind and phase.bytes > self.hardware.memory:
                    remedies |= try_remedies(config, self.workload, self.hardware, phase)[0]
        return remedies

    def _without_needless(self, settings: Settings, remedies: Settings) -> Settings:
        for key in remedies:
            without = {other: value for other, value in settings.items() if other != key}
            if self._fits(without):
                settings = without
        return settings

    def _changes(self, settings: Settings) -> Settings:
        """One role's key may follow another's, so where one changes they are all given."""
        changing = {_kind(key) for key, value in settings.items() if setting_at(self.config, key) != value}
        return {key: settings[key] for key in sorted(settings) if _kind(key) in changing}

    def _fits(self, settings: Settings, pool: PoolShape | None = None) -> bool:
        phases = estimate(self._with(settings), self.workload, self.hardware)
        return all(phase.bytes <= self.hardware.memory for phase in phases if pool in (None, phase.pool))

    def _order(self, settings: Settings) -> tuple[int, float]:
        phases = self._chosen_phases(settings)
        idle = sum(phase.passes.idle_share > _MOST_IDLE for phase in phases if phase.passes)
        return idle, sum(phase.cost for phase in phases)

    def _chosen_phases(self, settings: Settings) -> list[Phase]:
        return chosen_phases(self._with(settings), self.workload, self.hardware)

    def _with(self, settings: Settings) -> Config:
        return functools.reduce(lambda config, item: with_setting(config, *item), settings.items(), self.config)


def _kind(key: str) -> str:
    return key.rpartition(".")[2].removeprefix("ppo_").removeprefix("log_prob_")


def _layout_settings(roles: list[RoleSpec], layout: Layout) -> Settings:
    settings: Settings = {}
    for role in roles:
        settings |= {f"{role.section}.{key}": getattr(layout, size) for size, key in _KEYS.items()}
        settings[f"{role.sharding_section}.fsdp_size"] = -1
        if role.trains:
            settings[f"{role.model_section}.enable_gradient_checkpointing"] = True
    return settings


def _budgets(roles: list[RoleSpec]) -> Iterator[Settings]:
    """As they are, and then with the largest halved again and again."""
    budgets = {role.budget_key: role.limits.tokens for role in roles if role.limits.tokens}
    most = max(budgets.values(), default=0)
    yield dict(budgets)
    while (most := most // 2) >= _LEAST_BUDGET:
        yield {key: min(budget, most) for key, budget in budgets.items()}


def _offloads(roles: list[RoleSpec]) -> Iterator[Settings]:
    trained = [role for role in roles if role.trains]
    yield {}
    of_state = {f"{role.sharding_section}.param_offload": True for role in roles}
    of_state |= {f"{role.sharding_section}.optimizer_offload": True for role in trained}
    yield of_state
    of_activations = {f"{role.model_section}.enable_activation_offload": True for role in trained}
    yield of_state | of_activations
    yield of_state | of_activations | {f"{role.sharding_section}.optimizer_streaming": True for role in trained}
