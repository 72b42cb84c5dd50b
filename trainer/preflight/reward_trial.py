"""Tries the user's reward functions on a few rows, with made-up responses."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from configs.components import Component
from configs.errors import Findings
from configs.schema import Config
from configs.user_code import UserCode
from reward.calls.arguments import Caller
from reward.calls.fitting import check_functions, hint_if_opaque
from reward.combine import describe_failure
from reward.functions import Traits
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.score import Call, Outcome, Score, ScoreFailure
from reward.scoring import Moment, RunLength, Scoring
from rollout.agents.catalog import SINGLE_TURN, Catalog
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory
from trainer.collection.scoring import added_info, sample_of
from trainer.event_loop import EventLoop
from trainer.preflight.scoring_process import ScoringProcess

logger = logging.getLogger("lockstep")

_WRONG_RESPONSE = "I do not know."
_Scorer = Callable[[str, Call], list[Outcome]]


class Tried(NamedTuple):
    component: Component
    row: Row
    response: str
    score: float | None  # None: the function does not apply.


class RewardTrial:
    def __init__(self, config: Config, plan: RewardPlan, catalog: Catalog, rows: Sequence[Row]) -> None:
        self._config = config
        self._plan = plan
        self._catalog = catalog
        self._rows = rows

    def in_pool(self, pool: ScorerPool, loop: EventLoop) -> None:
        """Where the functions will run, with Ray's runtime environment."""
        self._run(lambda name, call: loop.run(pool.score(name, call)), pool.traits)

    def without_ray(self, code: UserCode) -> list[Tried]:
        """It also loads the built-in scorers, which shows a sandbox that cannot work."""
        process = ScoringProcess(self._plan.functions, code, self._plan.config.timeout)
        try:
            return self._run(process.score, process.start())
        finally:
            process.end()

    def _run(self, score: _Scorer, traits: Mapping[str, Traits]) -> list[Tried]:
        check_functions(self._plan, traits, self._rows)
        tried: list[Tried] = []
        findings = Findings()
        for component in self._plan.function_components:
            caller = self._plan.caller(component, traits)
            if component.model and caller.signature.model_arguments:  # That model is not up yet.
                continue
            tried += self._try(component, caller, score, findings)
        findings.raise_any()
        return tried

    def _try(self, component: Component, caller: Caller, score: _Scorer, findings: Findings) -> list[Tried]:
        """Up to its first failure."""
        rows = self._rows_for(component)
        if caller.signature.reads_environment:  # A trial has none.
            rows = [row for row in rows if self._catalog.environment_for(row) is None]
        if not rows:
            return []
        groups = [self._group(row, caller.signature.needs_group) for row in rows]
        outcomes = (outcome for call in caller.calls(groups) for outcome in score(component.key("function"), call))
        tried = []
        shown = set()  # A group repeats its responses.
        for scoring, outcome in zip(itertools.chain.from_iterable(groups), outcomes, strict=True):
            row = scoring.row
            response = scoring.session.answer
            if not isinstance(outcome, ScoreFailure):
                if (id(row), response) not in shown:
                    tried.append(Tried(component, row, response, outcome.value if isinstance(outcome, Score) else None))
                shown.add((id(row), response))
                continue
            message = f"{row.origin}, with the trial response {response!r:.80}: {describe_failure(component, outcome)}"
            message += _hint(component, caller, row, outcome)
            # An agent may give the function more than a trial can.
            if self._plan.config.on_error == "raise" and self._catalog.name_for(row) == SINGLE_TURN:
                findings.add(f"{message}\nTo start without this trial, set reward.trial_rows=0.")
            else:
                logger.warning(message)
            break
        return tried

    def _rows_for(self, component: Component) -> list[Row]:
        """The first row of each data source, and then the first others."""
        count = self._plan.config.trial_rows
        covered = [row for row in self._rows if self._plan.covers(component, row)]
        firsts: dict[str, Row] = {}
        for row in covered:
            firsts.setdefault(row.data_source, row)
        others = [row for row in covered[:count] if row is not firsts[row.data_source]]
        return [*firsts.values(), *others][:count]

    def _group(self, row: Row, is_whole: bool) -> list[Scoring]:
        """A function that sees groups may rely on their size."""
        responses = list(_responses(row))
        size = self._config.actor_rollout_ref.rollout.n if is_whole else len(responses)
        return [self._scoring(row, index, responses[index % len(responses)]) for index in range(size)]

    def _scoring(self, row: Row, index: int, response: str) -> Scoring:
        """No tokenizer has been read yet, so the response's bytes stand for its tokens."""
        metadata = {"rollout_turns": 1, "rollout_stop_reason": "completed"}
        trajectory = Trajectory([0], list(response.encode(errors="replace")))
        messages = [{"role": "assistant", "content": response}]
        session = Session(SessionId("trial", index), [trajectory], metadata, response, response, messages=messages)
        trainer = self._config.trainer
        sample = sample_of(row, session, added_info(self._config.reward, trainer.experiment_name))
        return Scoring(row, session, sample, Moment(1, False, RunLength(trainer.total_training_steps or 1)), [])


def _responses(row: Row) -> Iterator[str]:
    if isinstance(row.ground_truth, str | int | float) and row.ground_truth != "":
        yield str(row.ground_truth)
    yield _WRONG_RESPONSE


def _hint(component: Component, caller: Caller, row: Row, failure: ScoreFailure) -> str:
    """For the failures that are typical of a function written for TRL."""
    if caller.signature.style == "trl" and row.is_plain_text and "string ind" in failure.reason:
        return (
            "\nThis row's prompt is plain text, so the function got strings, as it would from TRL. "
            "For lists of messages, build the prompt with data.prompt_template."
        )
    return hint_if_opaque(component, caller.signature)
