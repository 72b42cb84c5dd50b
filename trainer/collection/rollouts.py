"""The batch source of RL. It owns the engine, with its sleep and its weights, the agents and the scorers."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.agents.generation import GenerationPlan
from rollout.prompts import GREEDY, Prompt, Row
from trainer.collection.groups import Collector, Groups
from trainer.collection.ledger.entries import Draw, Ledger, sampled_tokens
from trainer.collection.ledger.solved import ledger_metrics
from trainer.collection.metrics.breakdown import source_metrics, tool_metrics
from trainer.collection.metrics.sessions import session_metrics
from trainer.collection.metrics.validation import validation_metrics
from trainer.collection.policies import BatchPolicy
from trainer.collection.scored import Group
from trainer.collection.source import Batch, SourceState
from trainer.data.stream import PromptStream, as_prompts
from trainer.step_log import StepLog
from workers.tokens.arrays import Ints

_GENERATED_TOKENS = "training/generated_tokens"


@dataclass(frozen=True)
class Training:
    stream: PromptStream
    ledger: Ledger
    solved_above: float | None
    plan: GenerationPlan
    policy: BatchPolicy
    max_prompt_length: int
    needs_greedy_scores: bool  # For remax.
    named_sources: Collection[str]  # The data sources that have metrics of their own.
    filter_metric: str | None = None  # What a group must vary in, if DAPO's filter is on and names it.


@dataclass(frozen=True)
class Validation:
    rows: Sequence[Row]
    plan: GenerationPlan
    at_once: int | None  # Prompts. None: all.


class _StepLauncher:
    def __init__(self, step: int, training: Training, groups: Groups) -> None:
        self.step = step
        self.epoch_size = len(training.stream)
        self.ledger = training.ledger
        self.draws: list[Draw] = []  # Of the groups that were taken.
        self._stream = training.stream
        self._plan = dataclasses.replace(training.plan, step=step)
        self._filter_metric = training.filter_metric
        self._groups = groups
        self._launched = 0

    def draw(self, count: int) -> list[Row]:
        return self._stream.draw(count)

    def places_in(self, file: int) -> Ints:
        return self._stream.places_in(file)

    def launch(self, rows: Sequence[Row]) -> None:
        self._groups.launch(as_prompts(rows, str(self.step), self._launched), self._plan)
        self._launched += len(rows)

    def take(self, count: int) -> list[Group]:
        groups = self._groups.take(count)
        self.draws += [Draw.of(group, self._filter_metric) for group in groups]
        return groups

    def cancel(self) -> list[Row]:
        return [prompt.row for prompt in self._groups.cancel()]


class RolloutSource:
    def __init__(
        self, collector: Collector, training: Training, validation: Validation, policy_state: Mapping[str, Any]
    ) -> None:
        self.collector = collector
        self._engine = collector.engine
        self.training = training
        self._validation = validation
        self._policy_state = policy_state
        self._groups = Groups(collector)

    @property
    def state(self) -> SourceState:
        return SourceState(self.training.stream.position, self._policy_state, self.training.ledger)

    def next_batch(self, step: int) -> Batch:
        training = self.training
        log = StepLog(step)
        busy_before = self._engine.occupancy.seconds
        self._groups.generation_seconds = self._groups.scoring_seconds = 0.0
        launcher = _StepLauncher(step, training, self._groups)
        filled = training.policy.fill(launcher, self._policy_state)
        self._policy_state = filled.state
        self._groups.wait_until_generated()  # Those that the policy has left running need the engine's weights.
        _add_seconds(log, self._groups)
        log.add(filled.metrics)
        training.ledger.record(step, launcher.draws)
        log.add(ledger_metrics(training.ledger, training.solved_above))
        log.add({_GENERATED_TOKENS: sum(int(draw.lengths.sum()) for draw in launcher.draws)})
        groups = filled.groups
        if training.needs_greedy_scores:
            groups = self._with_greedy_scores(groups, log)
        sessions = list(itertools.chain.from_iterable(groups))
        log.add({"training/global_step": step, "training/epoch": training.stream.position.epoch})
        log.add(session_metrics(sessions, training.max_prompt_length, training.plan.response_length))
        log.add(source_metrics(sessions, training.named_sources, training.plan.response_length))
        log.add(tool_metrics(sessions))
        busy_share = (self._engine.occupancy.seconds - busy_before) / log.metrics["timing_s/gen"]
        log.add({"perf/replica_idle_ratio": max(0.0, 1 - busy_share)})
        with log.timed("sleep"):
            self._engine.sleep()
        return Batch(sessions, log)

    def follow_actor(self, step: int) -> StepLog:
        log = StepLog(step)
        if not self.collector.supervisor.is_abandoned:
            with log.timed("update_weights"):
                self._engine.sync_weights()
        return log

    def validate(self, step: int) -> Batch:
        validation = self._validation
        prompts = as_prompts(validation.rows, "val")
        plan = dataclasses.replace(validation.plan, step=step)
        at_once = validation.at_once or len(prompts)
        groups = Groups(self.collector)
        for first in range(0, len(prompts), at_once):
            groups.launch(prompts[first : first + at_once], plan)
            groups.wait_until_generated()
        sessions = list(itertools.chain.from_iterable(groups.take(len(prompts))))
        log = StepLog(step)
        log.add(validation_metrics(sessions))
        return Batch(sessions, log)

    def abort(self) -> None:
        self._engine.abort()

    def free_devices(self) -> None:
        self._engine.sleep()

    def abandon(self) -> None:
        self.collector.supervisor.abandon()

    def _with_greedy_scores(self, groups: list[Group], log: StepLog) -> list[Group]:
        plan = self.training.plan
        greedy = dataclasses.replace(
            plan.sampling, temperature=0.0, top_k=-1, top_p=1.0, records_sets=False, records_routes=False
        )
        prompts = [Prompt(GREEDY + group[0].session.id.uid, group[0].row) for group in groups]
        answers = Groups(self.collector)
        answers.launch(prompts, dataclasses.replace(plan, samples=1, sampling=greedy, step=log.step))
        greedy_sessions = [answer for [answer] in answers.take(len(prompts))]
        scores = [math.nan if answer.score.dropped else answer.score.value for answer in greedy_sessions]
        _add_seconds(log, answers)
        log.metrics[_GENERATED_TOKENS] += sum(sampled_tokens(answer.session) for answer in greedy_sessions)
        known = [score for score in scores if not math.isnan(score)]
        if known:
            log.add({"critic/greedy_score/mean": sum(known) / len(known)})
        result = []
        for group, score in zip(groups, scores, strict=True):
            result.append([dataclasses.replace(scored, greedy_score=score) for scored in group])
        return result


def _add_seconds(log: StepLog, groups: Groups) -> None:
    log.add_seconds("gen", groups.generation_seconds)
    log.add_seconds("reward", groups.scoring_seconds)
