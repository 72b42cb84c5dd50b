"""Scores sessions: at once where it can, and after generation where a scorer needs the whole batch or its devices."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from configs.components import Component
from configs.errors import LockstepError
from configs.sections import ROLLOUT
from reward.combine import combine, describe_failure
from reward.models.classifier import ClassifierScorer
from reward.models.generation import RemoteChat, ReplicaChat
from reward.models.judge import Judge
from reward.models.replicas import Dispatcher, RewardReplicas
from reward.models.routes import function_arguments
from reward.models.spec import text_of
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.score import Outcome, Sample, Score, ScoreFailure
from reward.verifiers.registry import verifier_for
from rollout.metadata import TURN_REWARD_FIELDS
from rollout.prompts import Row

_CUT_OFF = ("finish_length", "finish_abort", "budget_exhausted", "context_exhausted")


@dataclass
class Scoring:
    """One session on its way to a reward."""

    row: Row
    sample: Sample
    response_length: int
    components: list[Component]
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # By place in `components`.


def check_models_are_used(plan: RewardPlan, pool: ScorerPool) -> None:
    """A function shows whether it wants a model only once it is imported."""
    used = {each.model.key for each in plan.components if each.model and _queries_model(each, pool)}
    unused = [key for key in plan.models if key not in used]
    if unused:
        raise LockstepError(
            f"{unused[0]} would serve nothing: the reward function has no parameter reward_router_address. Add it, or "
            "turn the model off. To add the model's score to the function's, use reward.components."
        )


def _queries_model(component: Component, pool: ScorerPool) -> bool:
    if not component.is_function:
        return True
    return "reward_router_address" in pool.traits[component.key("function")].model_arguments


def _for_verifier(scoring: Scoring) -> Sample:
    """Its `extra_info` holds what a verifier's `compute_score` may ask for by name."""
    questions = [text_of(message) for message in scoring.row.messages if message["role"] == "user"]
    cut_off = scoring.sample.extra_info.get("stop_reason") in _CUT_OFF
    return replace(scoring.sample, extra_info={"question": questions[-1] if questions else "", "cut_off": cut_off})


class Rewards:
    def __init__(
        self, plan: RewardPlan, pool: ScorerPool, replicas: Mapping[str, RewardReplicas], continues_prompt: bool
    ) -> None:
        self._plan = plan
        self._pool = pool
        dispatchers = {key: Dispatcher(model.endpoints) for key, model in replicas.items()}
        # Both go by the component's name.
        self._scorers: dict[str | None, ClassifierScorer | Judge] = {}
        self._colocated: dict[str | None, RewardReplicas] = {}
        for component in plan.components:
            if component.model:
                key = component.model.key
                self._connect_to_model(component, replicas[key], dispatchers[key], continues_prompt)
            elif component.config.type == "judge":
                self._add_judge(component, plan.remote_chats[component.key("judge")])

    def _connect_to_model(
        self, component: Component, model: RewardReplicas, dispatcher: Dispatcher, continues_prompt: bool
    ) -> None:
        if model.is_colocated and _queries_model(component, self._pool):
            self._colocated[component.name] = model
        if component.config.type == "reward_model":
            self._scorers[component.name] = ClassifierScorer(dispatcher, self._plan.config.timeout, continues_prompt)
        elif component.config.type == "judge":
            self._add_judge(component, ReplicaChat(dispatcher))
        elif self._pool.traits[component.key("function")].model_arguments:
            self._pool.attach(component.key("function"), functools.partial(function_arguments, model.endpoints))

    def _add_judge(self, component: Component, chat: ReplicaChat | RemoteChat) -> None:
        rule = self._plan.judges[component.key("judge")]
        self._scorers[component.name] = Judge(rule, chat, self._plan.config.timeout)

    @property
    def takes_devices(self) -> bool:
        """Whether `finish` may want the devices that the policy's engine has."""
        return bool(self._colocated)

    def can_score(self, row: Row) -> bool:
        return self._plan.can_score(row)

    def reads_turn_rewards(self, row: Row) -> bool:
        """Whether a scorer of the row does. A function that may or may not is refused, since either guess could err."""
        components = self._plan.components_for(row, False)
        for component in components:
            fields = self._plan.judge_fields(component)
            if any(f"extra_info.{name}" in fields for name in TURN_REWARD_FIELDS):
                return True
        functions = [component.key("function") for component in components if component.is_function]
        if functions and not any(self._pool.traits[key].names_turn_rewards for key in functions):
            raise LockstepError(
                f"{row.origin}: a tool or an agent gave a reward, but the file of {functions[0]} reads neither "
                f"{' nor '.join(TURN_REWARD_FIELDS)} from extra_info. Set {ROLLOUT}.agent.turn_rewards to score, "
                "which adds such rewards, or to ignore, which leaves them to the function, as verl does."
            )
        return bool(functions)

    async def begin(self, row: Row, sample: Sample, response_length: int, validating: bool) -> Scoring:
        """Runs the components that need not wait."""
        scoring = Scoring(row, sample, response_length, self._plan.components_for(row, validating))
        async with asyncio.TaskGroup() as tasks:
            for component in scoring.components:
                if not self._waits(component):
                    tasks.create_task(self._run(component, scoring))
        return scoring

    async def finish(self, scorings: Sequence[Scoring], free_devices: Callable[[], None]) -> list[Score]:
        """Call when generation has ended. Models on the trainer's devices take turns there."""
        for component in filter(self._waits, self._plan.components):
            covered = [scoring for scoring in scorings if component in scoring.components]
            if not covered:
                continue
            model = self._colocated.get(component.name)
            if model:
                await asyncio.to_thread(free_devices)
                await asyncio.to_thread(model.wake)
            await self._run_on_all(component, covered)
            if model:
                await asyncio.to_thread(model.sleep)
        return [self._combined(scoring) for scoring in scorings]

    def _combined(self, scoring: Scoring) -> Score:
        outcomes = [(component, scoring.outcomes[place]) for place, component in enumerate(scoring.components)]
        return combine(outcomes, scoring.response_length, self._plan.config)

    def _waits(self, component: Component) -> bool:
        shares_devices = component.model is not None and component.name in self._colocated
        return shares_devices or component.config.type == "batch_function"

    async def _run_on_all(self, component: Component, scorings: Sequence[Scoring]) -> None:
        if component.config.type == "batch_function":
            outcomes = await self._pool.score_together(component.key("function"), [each.sample for each in scorings])
            for scoring, outcome in zip(scorings, outcomes, strict=True):
                self._record(component, scoring, outcome)
            return
        async with asyncio.TaskGroup() as tasks:
            for scoring in scorings:
                tasks.create_task(self._run(component, scoring))

    async def _run(self, component: Component, scoring: Scoring) -> None:
        if component.is_function:
            outcome = await self._pool.score(component.key("function"), scoring.sample)
        elif component.is_rule:
            outcome = await self._pool.score(verifier_for(scoring.row.data_source) or "", _for_verifier(scoring))
        else:
            outcome = await self._scorers[component.name].score(scoring.row, scoring.sample)
        self._record(component, scoring, outcome)

    def _record(self, component: Component, scoring: Scoring, outcome: Outcome) -> None:
        if isinstance(outcome, ScoreFailure) and self._plan.config.on_error == "raise":
            raise LockstepError(
                f"{scoring.row.origin}: {describe_failure(component, outcome)}\n"
                "To go on after such failures, set reward.on_error to drop or to a number."
            )
        scoring.outcomes[scoring.components.index(component)] = outcome
