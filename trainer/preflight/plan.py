"""The plan of a run, as text."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from configs.replicas import PoolShape, replicas_per_node
from configs.roles import engines_of, own_pools, roles_of, sharded_roles
from configs.schema import Config
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.inputs import Inputs
from trainer.preflight.memory import Workload, estimate
from trainer.preflight.reward_trial import Tried
from trainer.preflight.shortfalls import shortfalls
from trainer.schedule import Schedule
from workers.parallel.dims import ParallelDims

_SHOWN_CHARACTERS = 4000


@dataclass(frozen=True)
class Plan:
    config: Config
    inputs: Inputs
    schedule: Schedule
    hardware: Hardware
    workload: Workload | None
    tried: Sequence[Tried]

    def __str__(self) -> str:
        sections = {
            "Pools": self._pools(),
            "Steps": self._steps(),
            "Prompts": self._prompts(),
            "The first prompt, as the model sees it": self._first_prompt(),
            "Reward functions, on made-up responses": self._rewards(),
            "Estimated peak memory per device": self._memory(),
        }
        bodies = {title: textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items()}
        return "\n\n".join(f"{title}\n{body}" for title, body in bodies.items() if body)

    def _pools(self) -> Iterator[str]:
        hardware = self.hardware
        for pool in [hardware.pool, *own_pools(roles_of(self.config))]:
            yield (
                f"{pool.section}: {pool.nodes} node(s) x {pool.devices_per_node} {hardware.device_type} device(s) "
                f"of {hardware.memory / GIB:.0f} GiB, computing in {hardware.dtype}"
            )
            yield from (f"  {line}" for line in self._residents(pool))
        if not hardware.is_here:
            yield "These devices are not on this machine. trainer.device_memory_gb gives their size."
        elif hardware.device_type == "cpu":
            yield "To plan for GPUs, set trainer.device=cuda."

    def _residents(self, pool: PoolShape) -> Iterator[str]:
        for role in sharded_roles(self.config):
            if self.hardware.pool_of(role) == pool:
                weights = f", {self.workload.shapes[role.name].parameters:,} parameters" if self.workload else ""
                yield f"{role.section}: {ParallelDims(role.layout, pool.size)}{weights}"
        for engine in engines_of(self.config):
            if self.hardware.pool_of(engine) == pool:
                own = engine.config
                count = pool.nodes * replicas_per_node(own, engine.section, pool)
                yield f"{engine.section}: {count} {own.name} replica(s) of {own.devices_per_replica} device(s)"

    def _steps(self) -> Iterator[str]:
        config = self.config
        schedule = self.schedule
        prompts = config.data.train_batch_size
        steps = range(schedule.first_step + 1, schedule.last_step + 1)
        if schedule.first_step:
            yield f"From the checkpoint of step {schedule.first_step}"
        size = f" of {prompts} prompts x {self.inputs.train_plan.samples}" if steps else ""
        yield f"{len(steps):,} step(s){size}"
        for role in roles_of(config):
            first_step = config.trainer.critic_warmup if role.name == "actor" else 0
            count = sum(step >= first_step for step in steps)
            if role.update and count:
                per_step = role.update.ppo_epochs * math.ceil(prompts / role.update.ppo_mini_batch_size)
                yield f"{count * per_step:,} optimizer update(s) of the {role.name}, {per_step} per step"
        validations = int(schedule.validates_first) + sum(map(schedule.validates, steps))
        yield f"{validations:,} validation(s) and {sum(map(schedule.saves, steps)):,} scheduled checkpoint(s)"
        minutes = config.trainer.minutes_between_saves
        if steps and minutes:
            yield f"A checkpoint also when {minutes:g} minute(s) have passed without one"

    def _prompts(self) -> Iterator[str]:
        limit = self.inputs.renderer.format.max_length
        for split, lengths in self.inputs.prompt_lengths.items():
            if not len(lengths):
                continue
            rows = len(self.inputs.train_rows if split == "train" else self.inputs.val_rows)
            dropped = len(lengths) - rows
            truncated = np.count_nonzero(lengths > limit) - dropped
            cut = f", {truncated:,} truncated" if truncated else ""
            marks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
            spread = ", ".join(f"{name} {np.percentile(lengths, at, method='higher')}" for name, at in marks.items())
            yield f"{split}: {rows:,} rows, {dropped:,} dropped{cut} (limit {limit}); tokens: {spread}"

    def _first_prompt(self) -> Iterator[str]:
        renderer = self.inputs.renderer
        row = (self.inputs.train_rows or self.inputs.val_rows)[0]
        text = renderer.tokenizer.decode(renderer.ids(row, self.inputs.catalog.schemas_for(row)))
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]}\n[...]\n{text[-_SHOWN_CHARACTERS // 2 :]}"
        yield row.origin
        yield from (f"| {line}" for line in text.split("\n"))

    def _rewards(self) -> Iterator[str]:
        for component, row, response, score in self.tried:
            yield f"{row.origin}: {component.title} gives {score:g} for {response!r:.60}"

    def _memory(self) -> Iterator[str]:
        if not self.workload:
            return
        phases = estimate(self.config, self.workload, self.hardware)
        width = max(len(phase.name) for phase in phases)
        for phase in phases:
            yield f"{phase.name:<{width}}  {phase.bytes / GIB:7.2f} GiB  on {phase.pool.section}"
        warnings = list(shortfalls(self.config, self.workload, self.hardware))
        yield from warnings or ["It should fit."]
