"""Tries the user's reward functions on a few rows, with made-up responses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from configs.components import Component
from configs.errors import Findings
from configs.schema import Config
from reward.combine import describe_failure
from reward.functions import Traits
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.score import Outcome, Sample, Score
from rollout.agents.catalog import SINGLE_TURN, Catalog
from rollout.prompts import Row
from rollout.trajectory import Session, SessionId, Trajectory
from trainer.collection.collect import added_info, sample_of
from trainer.preflight.scoring_process import ScoringProcess

logger = logging.getLogger("lockstep")

_WRONG_RESPONSE = "I do not know."
_Scorer = Callable[[Component, list[Sample]], Awaitable[list[Outcome]]]


class Tried(NamedTuple):
    component: Component
    row: Row
    response: str
    score: float


class RewardTrial:
    def __init__(self, config: Config, plan: RewardPlan, catalog: Catalog, rows: Sequence[Row]) -> None:
        self._config, self._plan, self._catalog, self._rows = config, plan, catalog, rows

    def in_pool(self, pool: ScorerPool, runner: asyncio.Runner) -> None:
        """Where the functions will run, with Ray's runtime environment."""

        async def score(component: Component, samples: list[Sample]) -> list[Outcome]:
            if component.config.type == "batch_function":
                return await pool.score_together(component.key("function"), samples)
            return [await pool.score(component.key("function"), each) for each in samples]

        runner.run(self._run(score, pool.traits))

    def without_ray(self) -> list[Tried]:
        """It also loads the built-in scorers, which shows a sandbox that cannot work."""
        process = ScoringProcess(self._plan.functions, self._plan.config.timeout)

        async def score(component: Component, samples: list[Sample]) -> list[Outcome]:
            name = component.key("function")
            if component.config.type == "batch_function":
                return process.score("score_together", name, samples)
            return [process.score("score_each", name, [each])[0] for each in samples]

        try:
            return asyncio.run(self._run(score, process.start()))
        finally:
            process.end()

    async def _run(self, score: _Scorer, traits: Mapping[str, Traits]) -> list[Tried]:
        tried, findings = [], Findings()
        for component in filter(lambda each: each.is_function, self._plan.components):
            if component.model and traits[component.key("function")].model_arguments:  # That model is not up yet.
                continue
            cases = [(row, response) for row in self._rows_for(component) for response in _responses(row)]
            outcomes = await score(component, [self._sample(*case) for case in cases]) if cases else []
            for (row, response), outcome in zip(cases, outcomes, strict=True):
                if isinstance(outcome, Score):
                    tried.append(Tried(component, row, response, outcome.value))
                    continue
                message = f"{row.origin}, with the trial response {response!r:.80}: "
                message += describe_failure(component, outcome)
                # An agent may give the function more than a trial can.
                if self._plan.config.on_error == "raise" and self._catalog.name_for(row) == SINGLE_TURN:
                    findings.add(f"{message}\nTo start without this trial, set reward.trial_rows=0.")
                else:
                    logger.warning(message)
                break
        findings.raise_any()
        return tried

    def _rows_for(self, component: Component) -> list[Row]:
        """The first row of each data source, and then the first others."""
        covered = [row for row in self._rows if component.covers(row.data_source)]
        firsts = list({row.data_source: row for row in reversed(covered)}.values())[::-1]
        count = self._plan.config.trial_rows
        return list({id(row): row for row in [*firsts, *covered[:count]]}.values())[:count]

    def _sample(self, row: Row, response: str) -> Sample:
        metadata = {"rollout_turns": 1, "rollout_stop_reason": "completed"}
        session = Session(SessionId("trial", 0), [Trajectory([0], [0])], metadata, response, response)
        return sample_of(row, session, added_info(self._config))


def _responses(row: Row) -> Iterator[str]:
    if isinstance(row.ground_truth, str | int | float) and row.ground_truth != "":
        yield str(row.ground_truth)
    yield _WRONG_RESPONSE
