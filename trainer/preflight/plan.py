"""The plan of a run, as text."""

import functools
import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from configs.replicas import PoolShape, count_replicas
from configs.roles import engines_of, own_pools, roles_of, sharded_roles
from configs.schema import Config
from configs.schema.data import DataFile
from rollout.prompts import Row
from rollout.trajectory import Trajectory
from trainer.data.dialogues import Dialogue
from trainer.data.rows import Split
from trainer.preflight.choices import chosen_phases, described, pass_of, recomputation_of
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.inputs import Inputs
from trainer.preflight.layouts import LayoutSearch
from trainer.preflight.memory import Phase, Workload, snapshots
from trainer.preflight.reward_trial import Tried
from trainer.preflight.shortfalls import shortfalls
from trainer.schedule import Schedule
from workers.parallel.dims import ParallelDims

_SHOWN_CHARACTERS = 4000
_SHOWN_SOURCES = 5


@dataclass(frozen=True)
class Plan:
    config: Config
    inputs: Inputs
    schedule: Schedule
    hardware: Hardware
    workload: Workload | None
    tried: Sequence[Tried]
    spellings: Mapping[str, str]  # Of the keys that the user has spelled otherwise.

    def __str__(self) -> str:
        what = "dialogue" if self.config.trainer.supervised else "prompt"
        sections = {
            "Pools": self._pools(),
            "Steps": self._steps(),
            f"{what.title()}s": self._prompts(),
            "Files": self._files(),
            f"The first {what}, as the model sees it": self._first_prompts(),
            "Reward functions, on made-up responses": self._rewards(),
            "Estimated traffic": self._traffic(),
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
                count = count_replicas(own, engine.section, pool)
                nodes = f", each on {pool.nodes // count} nodes" if count < pool.nodes else ""
                yield f"{engine.section}: {count} {own.name} replica(s) of {own.devices_per_replica} device(s){nodes}"

    def _steps(self) -> Iterator[str]:
        config = self.config
        schedule = self.schedule
        prompts = config.data.train_batch_size
        steps = range(schedule.first_step + 1, schedule.last_step + 1)
        if schedule.first_step:
            yield f"From the checkpoint of step {schedule.first_step}"
        what = "dialogues" if config.trainer.supervised else f"prompts x {self.inputs.train_plan.samples}"
        size = f" of {prompts} {what}" if steps else ""
        yield f"{len(steps):,} step(s){size}"
        long_tail = config.actor_rollout_ref.rollout.long_tail
        if steps and long_tail.mode != "wait":
            fate = "sampled afresh later" if long_tail.mode == "defer" else "continued under newer weights"
            extra = long_tail.extra_groups(prompts)
            yield f"Up to {extra} more prompt(s) are launched, and the last to finish are {fate}"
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
            kept = self.inputs.train_rows if split == "train" else self.inputs.val_rows
            rows = len(kept)
            dropped = len(lengths) - rows
            truncated = np.count_nonzero(lengths > limit) - dropped
            cut = f", {truncated:,} truncated" if truncated else ""
            marks = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
            spread = ", ".join(f"{name} {np.percentile(lengths, at, method='higher')}" for name, at in marks.items())
            yield f"{split}: {rows:,} rows, {dropped:,} dropped{cut} (limit {limit}); tokens: {spread}"
            if sizes := self.inputs.image_tokens(kept):
                with_images = sum(bool(row.pictures) for row in kept)
                yield f"  {with_images:,} rows have {len(sizes):,} images, of {np.mean(sizes):,.0f} tokens on average"
        data = self.config.data
        if data.holds_out:
            yield f"val is held out of data.train_files, with the seed {data.val_holdout_seed}"
        if self.inputs.overlap:
            yield self.inputs.overlap.summary
        elif self.inputs.train_rows and self.inputs.val_rows:
            yield "No prompt is in both sets"

    def _rows_by_entry(self) -> dict[tuple[Split, int], list[Row]]:
        found = defaultdict(list)
        splits: dict[Split, list[Row]] = {"train": self.inputs.train_rows, "val": self.inputs.val_rows}
        for split, rows in splits.items():
            for row in rows:
                found[split, row.file].append(row)
        return found

    def _entry(self, split: Split, place: int) -> str | DataFile:
        data = self.config.data
        files = data.train_files if split == "train" or data.holds_out else data.val_files
        return files[place]

    def _files(self) -> Iterator[str]:
        if self.config.data.custom_cls.path:  # It does not say where a row is from.
            return
        for (split, place), rows in self._rows_by_entry().items():
            sources = list(dict.fromkeys(row.data_source for row in rows))
            named = ", ".join(sources[:_SHOWN_SOURCES])
            if len(sources) > _SHOWN_SOURCES:
                named += f" and {len(sources) - _SHOWN_SOURCES:,} more"
            scorer = f"; scorer {rows[0].scorer}" if rows[0].scorer else ""
            yield f"{split}: {self._entry(split, place)}: {len(rows):,} rows; data source {named}{scorer}"

    def _first_prompts(self) -> Iterator[str]:
        """One for each way in which the entries are read."""
        firsts: dict[DataFile | None, Row] = {}
        for (split, place), rows in self._rows_by_entry().items():
            entry = self._entry(split, place)
            firsts.setdefault(entry if isinstance(entry, DataFile) else None, rows[0])
        renderer = self.inputs.renderer
        for row in firsts.values():
            if isinstance(row, Dialogue) and row.trajectory:
                text = _with_loss_marked(row.trajectory, renderer.tokenizer)
            else:
                text = renderer.tokenizer.decode(renderer.ids(row, self.inputs.catalog.schemas_for(row)))
            if renderer.format.pictures:
                text = renderer.format.pictures.with_runs_counted(text)
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]}\n[...]\n{text[-_SHOWN_CHARACTERS // 2 :]}"
            yield row.origin
            yield from (f"| {line}" for line in text.split("\n"))
            if row.ground_truth is not None:
                yield f"Its ground truth: {row.ground_truth!r:.200}"
        if self.config.trainer.supervised:
            yield "The loss covers what is between [[ and ]]."

    def _rewards(self) -> Iterator[str]:
        for component, row, response, score in self.tried:
            verdict = "does not apply to" if score is None else f"gives {score:g} for"
            yield f"{row.origin}: {component.title} {verdict} {response!r:.60}"

    @functools.cached_property
    def _phases(self) -> list[Phase]:
        if not self.workload:
            return []
        return chosen_phases(self.config, self.workload, self.hardware)

    def _traffic(self) -> Iterator[str]:
        for role in sharded_roles(self.config):
            phase = pass_of(role, self._phases)
            if phase and phase.passes and phase.pool.size > 1:
                yield f"{phase.name}: {phase.passes.traffic}, over {phase.passes.count:,} micro-batch(es)"
                if phase.passes.dims.fsdp_ranks > 1:
                    yield f"  The {role.name} {described(phase.role)}."

    def _memory(self) -> Iterator[str]:
        if not self.workload:
            return
        width = max(len(phase.name) for phase in self._phases)
        for phase in self._phases:
            yield f"{phase.name:<{width}}  {phase.bytes / GIB:7.2f} GiB  on {phase.pool.section}"
        for phase in self._phases:
            if phase.kind == "pass" and phase.role.trains:
                yield f"The {phase.role.name} {recomputation_of(phase.role, self.workload)}."
            if phase.on_host:
                size = phase.on_host * phase.pool.devices_per_node
                yield f"The {phase.name}'s activations take {size / GIB:.2f} GiB of pinned host memory per node."
            if phase.streamed:
                size = phase.streamed * phase.pool.devices_per_node
                yield f"The {phase.role.name}'s optimizer takes {size / GIB:.2f} GiB of pinned host memory per node."
        for pool, size in snapshots(self.config, self.workload, self.hardware).items():
            yield f"A checkpoint being written takes {size / GIB:.2f} GiB of host memory per node of {pool.section}."
        warnings = list(shortfalls(self.config, self.workload, self.hardware, self.spellings))
        yield from warnings or ["It should fit."]
        if warnings and self.hardware.pool.size > 1 and not self.config.trainer.val_only:
            search = LayoutSearch(self.config, self.workload, self.hardware, self.inputs.model_configs)
            yield from search.advice(self.spellings)


def _with_loss_marked(trajectory: Trajectory, tokenizer: Any) -> str:
    pieces = [tokenizer.decode(list(trajectory.prompt_ids))]
    tokens = zip(trajectory.loss_mask, trajectory.response_ids, strict=True)
    for has_loss, run in itertools.groupby(tokens, key=lambda pair: pair[0]):
        text = tokenizer.decode([token for _, token in run])
        pieces.append(f"[[{text}]]" if has_loss else text)
    return "".join(pieces)
