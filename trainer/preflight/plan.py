"""The plan of a run, as text."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from configs.components import engines_of
from configs.replicas import replicas_per_node
from configs.schema import Config, UpdateConfig
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.inputs import Inputs
from trainer.preflight.memory import Workload, estimate
from trainer.preflight.reward_trial import Tried
from trainer.preflight.shortfalls import shortfalls
from trainer.schedule import Schedule
from workers.cluster.pools import own_pool_shapes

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
        config, hardware = self.config, self.hardware
        for pool in [hardware.pool, *own_pool_shapes(config).values()]:
            size = pool.nodes * pool.devices_per_node
            yield (
                f"{pool.section}: {pool.nodes} node(s) x {pool.devices_per_node} {hardware.device_type} device(s) "
                f"of {hardware.memory / GIB:.0f} GiB, computing in {hardware.dtype}"
            )
            for key in (key for key in self.inputs.model_configs if hardware.pool_of(config, key) == pool):
                tensor, pipeline, _ = config.layouts[key]
                weights = f", {self.workload.shapes[key].parameters:,} parameters" if self.workload else ""
                yield f"  {key}: TP {tensor} x PP {pipeline} x DP {size // (tensor * pipeline)}{weights}"
            for key, _, engine in (each for each in engines_of(config) if hardware.pool_of(config, each.role) == pool):
                count = pool.nodes * replicas_per_node(engine, key, pool)
                yield f"  {key}: {count} {engine.name} replica(s) of {engine.devices_per_replica} device(s)"
        if not hardware.is_here:
            yield "These devices are not on this machine. trainer.device_memory_gb gives their size."
        elif hardware.device_type == "cpu":
            yield "To plan for GPUs, set trainer.device=cuda."

    def _steps(self) -> Iterator[str]:
        config = self.config
        schedule = self.schedule
        prompts = self.config.data.train_batch_size
        steps = range(schedule.first_step + 1, schedule.last_step + 1)
        if schedule.first_step:
            yield f"From the checkpoint of step {schedule.first_step}"
        size = f" of {prompts} prompts x {self.inputs.train_plan.samples}" if steps else ""
        yield f"{len(steps):,} step(s){size}"
        updates: list[tuple[str, UpdateConfig, int]] = [
            ("actor", config.actor_rollout_ref.actor, sum(step >= config.trainer.critic_warmup for step in steps)),
            ("critic", config.critic, len(steps) * config.uses_critic),
        ]
        for name, own, count in (each for each in updates if each[2]):
            per_step = own.ppo_epochs * math.ceil(prompts / own.ppo_mini_batch_size)
            yield f"{count * per_step:,} optimizer update(s) of the {name}, {per_step} per step"
        validations = schedule.validates_first + sum(map(schedule.validates, steps))
        yield f"{validations:,} validation(s) and {sum(map(schedule.saves, steps)):,} scheduled checkpoint(s)"

    def _prompts(self) -> Iterator[str]:
        limit = self.inputs.renderer.format.max_length
        kept = {"train": self.inputs.train_rows}
        for split, lengths in self.inputs.prompt_lengths.items():
            if not len(lengths):
                continue
            rows = len(kept.get(split, self.inputs.val_rows))
            over = np.count_nonzero(lengths > limit) - (len(lengths) - rows)
            cut = f", {over:,} truncated" if over else ""
            marks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
            spread = ", ".join(f"{name} {np.percentile(lengths, at, method='higher')}" for name, at in marks.items())
            yield f"{split}: {rows:,} rows, {len(lengths) - rows:,} dropped{cut} (limit {limit}); tokens: {spread}"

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
        if self.workload:
            phases = estimate(self.config, self.workload, self.hardware)
            width = max(len(phase.name) for phase in phases)
            yield from (f"{each.name:<{width}}  {each.bytes / GIB:7.2f} GiB  on {each.pool.section}" for each in phases)
            yield from list(shortfalls(self.config, self.workload, self.hardware)) or ["It should fit."]
