"""The batch source of RL. It owns the engine, with its sleep and its weights, the agents and the scorers."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from configs.schema import LongTailConfig
from rollout.agents.generation import GenerationPlan
from rollout.prompts import GREEDY, Prompt, Row
from trainer.collection.failures import DraftWatch
from trainer.collection.groups import Groups
from trainer.collection.launched import Collector, Launch
from trainer.collection.launcher import StepLauncher
from trainer.collection.ledger.entries import Ledger, sampled_tokens
from trainer.collection.ledger.solved import ledger_metrics
from trainer.collection.metrics.breakdown import source_metrics, tool_metrics
from trainer.collection.metrics.sessions import session_metrics
from trainer.collection.metrics.validation import validation_metrics
from trainer.collection.metrics.versions import draft_metrics, off_policy_metrics
from trainer.collection.policies import BatchPolicy
from trainer.collection.scored import Group
from trainer.collection.source import Batch, SourceState
from trainer.collection.unfinished import UnfinishedGroup
from trainer.data.stream import PromptStream, as_prompts
from trainer.step_log import StepLog

logger = logging.getLogger("lockstep")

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
    long_tail: LongTailConfig
    total_epochs: int | None  # None if epochs count in steps.
    filter_metric: str | None = None  # What a group must vary in, if DAPO's filter is on and names it.


@dataclass(frozen=True)
class Validation:
    rows: Sequence[Row]
    plan: GenerationPlan
    at_once: int | None  # Prompts. None: all.


class RolloutSource:
    def __init__(self, collector: Collector, training: Training, validation: Validation, saved: SourceState) -> None:
        self.collector = collector
        self._engine = collector.engine
        self.training = training
        self._validation = validation
        self._policy_state = saved.batch_policy
        self._drafts = DraftWatch()
        self._groups = Groups(collector, training.ledger.rows, training.plan, cuts=training.long_tail.mode != "wait")
        self._take_over(saved.unfinished)

    @property
    def state(self) -> SourceState:
        ledger = self.training.ledger
        unfinished = []
        for launch in self._groups.unfinished:
            place = ledger.place_of(launch.prompt.row)
            if place is not None:
                unfinished.append(
                    UnfinishedGroup(launch.prompt.uid, place, launch.first_step, launch.earlier_length, launch.heads)
                )
        position = dataclasses.replace(self.training.stream.position, unfinished=len(unfinished))
        return SourceState(position, self._policy_state, unfinished, ledger)

    def next_batch(self, step: int) -> Batch:
        training = self.training
        log = StepLog(step)
        groups = self._filled(log)
        if training.needs_greedy_scores:
            groups = self._with_greedy_scores(groups, log)
        sessions = list(itertools.chain.from_iterable(groups))
        log.add({"training/global_step": step, "training/epoch": training.stream.position.epoch})
        log.add(session_metrics(sessions, training.max_prompt_length, training.plan.response_length))
        log.add(source_metrics(sessions, training.named_sources, training.plan.response_length))
        log.add(tool_metrics(sessions))
        log.add(off_policy_metrics(sessions, step))
        log.add(draft_metrics(sessions))
        self._drafts.check(sessions, step)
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
        groups = Groups(self.collector, validation.rows, plan)
        for first in range(0, len(prompts), at_once):
            groups.launch([Launch(prompt) for prompt in prompts[first : first + at_once]])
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

    def _take_over(self, unfinished: Sequence[UnfinishedGroup]) -> None:
        """A checkpoint's groups."""
        training = self.training
        if not unfinished:
            return
        if training.long_tail.mode != "partial":
            logger.info("The checkpoint has %d unfinished group(s). They are sampled afresh.", len(unfinished))
            training.stream.defer([group.place for group in unfinished])
            return
        launches = []
        for group in unfinished:
            row = training.ledger.rows[group.place]
            launches.append(Launch(Prompt(group.uid, row), group.first_step, group.earlier_length, group.heads))
        self._groups.launch(launches)

    def _filled(self, log: StepLog) -> list[Group]:
        training = self.training
        ledger = training.ledger
        groups = self._groups
        groups.begin_step(log.step)
        # A scout costs a second prefill of its prompt.
        groups.sends_scouts = training.plan.samples * ledger.mean_length >= 2 * training.max_prompt_length
        self._engine.count_steps()  # Those of validation do not count.
        launcher = StepLauncher(
            log.step, training.stream, ledger, groups, training.total_epochs, training.filter_metric
        )
        filled = training.policy.fill(launcher, self._policy_state)
        self._policy_state = filled.state
        groups.suspend()
        _add_seconds(log, groups)
        log.add(filled.metrics)
        log.add(groups.activity.metrics())
        steps = self._engine.count_steps()
        log.add({"rollout/decoding_steps": groups.estimated_steps if steps is None else steps})
        if training.long_tail.mode != "wait":
            log.add({"rollout/long_tail/discarded_tokens": groups.discarded_tokens})
            log.add({"rollout/long_tail/held_groups": launcher.deferred + len(groups)})
        ledger.record(log.step, launcher.draws)
        log.add(ledger_metrics(ledger, training.solved_above))
        log.add({_GENERATED_TOKENS: groups.discarded_tokens + sum(int(draw.lengths.sum()) for draw in launcher.draws)})
        return filled.groups

    def _with_greedy_scores(self, groups: list[Group], log: StepLog) -> list[Group]:
        plan = self.training.plan
        greedy = dataclasses.replace(
            plan.sampling, temperature=0.0, top_k=-1, top_p=1.0, records_sets=False, records_routes=False
        )
        prompts = [Prompt(GREEDY + group[0].session.id.uid, group[0].row) for group in groups]
        baseline = dataclasses.replace(
            plan, samples=1, sampling=greedy, step=log.step, records_versions=False, is_baseline=True
        )
        answers = Groups(self.collector, [prompt.row for prompt in prompts], baseline)
        answers.launch([Launch(prompt) for prompt in prompts])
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
    log.add_seconds("gen", groups.activity.seconds)
    log.add_seconds("reward", groups.scoring_seconds)
