"""Tries the user's reward functions on a few rows, with made-up responses."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from configs.components import Component
from configs.errors import Findings
from configs.schema import Config
from configs.user_code import UserCode
from reward.combine import describe_failure
from reward.functions import Traits
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.score import Outcome, Sample, Score
from rollout.agents.catalog import SINGLE_TURN, Catalog
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory
from trainer.collection.scoring import added_info, sample_of
from trainer.event_loop import EventLoop
from trainer.preflight.scoring_process import ScoringProcess

logger = logging.getLogger("lockstep")

_WRONG_RESPONSE = "I do not know."
_Scorer = Callable[[Component, list[Sample]], list[Outcome]]


class Tried(NamedTuple):
    component: Component
    row: Row
    response: str
    score: float


class RewardTrial:
    def __init__(self, config: Config, plan: RewardPlan, catalog: Catalog, rows: Sequence[Row]) -> None:
        self._config = config
        self._plan = plan
        self._catalog = catalog
        self._rows = rows

    def in_pool(self, pool: ScorerPool, loop: EventLoop) -> None:
        """Where the functions will run, with Ray's runtime environment."""

        def score(component: Component, samples: list[Sample]) -> list[Outcome]:
            name = component.key("function")
            if component.config.type == "batch_function":
                return loop.run(pool.score_together(name, samples))
            return [loop.run(pool.score(name, each)) for each in samples]

        self._run(score, pool.traits)

    def without_ray(self, code: UserCode) -> list[Tried]:
        """It also loads the built-in scorers, which shows a sandbox that cannot work."""
        process = ScoringProcess(self._plan.functions, code, self._plan.config.timeout)

        def score(component: Component, samples: list[Sample]) -> list[Outcome]:
            name = component.key("function")
            if component.config.type == "batch_function":
                return process.score("score_together", name, samples)
            return [process.score("score_each", name, [each])[0] for each in samples]

        try:
            return self._run(score, process.start())
        finally:
            process.end()

    def _run(self, score: _Scorer, traits: Mapping[str, Traits]) -> list[Tried]:
        tried: list[Tried] = []
        findings = Findings()
        for component in self._plan.components:
            if not component.is_function:
                continue
            if component.model and traits[component.key("function")].model_arguments:  # That model is not up yet.
                continue
            tried += self._try(component, score, findings)
        findings.raise_any()
        return tried

    def _try(self, component: Component, score: _Scorer, findings: Findings) -> list[Tried]:
        """Up to its first failure."""
        cases: list[tuple[Row, str]] = []
        for row in self._rows_for(component):
            cases += [(row, response) for response in _responses(row)]
        if not cases:
            return []
        outcomes = score(component, [self._sample(row, response) for row, response in cases])
        tried = []
        for (row, response), outcome in zip(cases, outcomes, strict=True):
            if isinstance(outcome, Score):
                tried.append(Tried(component, row, response, outcome.value))
                continue
            message = f"{row.origin}, with the trial response {response!r:.80}: {describe_failure(component, outcome)}"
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
        covered = [row for row in self._rows if component.covers(row.data_source)]
        firsts: dict[str, Row] = {}
        for row in covered:
            firsts.setdefault(row.data_source, row)
        others = [row for row in covered[:count] if row is not firsts[row.data_source]]
        return [*firsts.values(), *others][:count]

    def _sample(self, row: Row, response: str) -> Sample:
        metadata = {"rollout_turns": 1, "rollout_stop_reason": "completed"}
        session = Session(SessionId("trial", 0), [Trajectory([0], [0])], metadata, response, response)
        return sample_of(row, session, added_info(self._config.reward, self._config.trainer.experiment_name))


def _responses(row: Row) -> Iterator[str]:
    if isinstance(row.ground_truth, str | int | float) and row.ground_truth != "":
        yield str(row.ground_truth)
    yield _WRONG_RESPONSE
