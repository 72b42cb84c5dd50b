"""Scores sessions: at once where it can, and else when their group has ended, or all of generation."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from configs.components import Component
from configs.errors import LockstepError
from configs.schema import ComponentConfig
from configs.sections import ROLLOUT
from reward.calls.arguments import Caller
from reward.calls.signature import Signature
from reward.combine import combine, describe_failure
from reward.models.classifier import ClassifierScorer
from reward.models.generation import RemoteChat, ReplicaChat
from reward.models.judge import Judge
from reward.models.replicas import Dispatcher, RewardReplicas
from reward.models.routes import function_arguments
from reward.plan import RewardPlan
from reward.pool import ScorerPool
from reward.score import Call, Outcome, Sample, Score, ScoreFailure
from reward.scoring import Moment, Scoring
from rollout.content import text_of
from rollout.metadata import CUT_OFF, TURN_REWARD_FIELDS
from rollout.prompts import Row
from rollout.trajectory import Session

_GRADE = Component("environment", ComponentConfig(), None)
_Groups = Sequence[Sequence[Scoring]]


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
    return "reward_router_address" in pool.traits[component.key("function")].signature.model_arguments


def _for_verifier(scoring: Scoring) -> Call:
    """Its `extra_info` holds what a verifier's `compute_score` may ask for by name."""
    questions = [text_of(message) for message in scoring.row.messages if message["role"] == "user"]
    cut_off = scoring.sample.extra_info.get("stop_reason") in CUT_OFF
    extra_info = {"question": questions[-1] if questions else "", "cut_off": cut_off}
    return Call(vars(scoring.sample) | {"extra_info": extra_info})


def _as_played(scoring: Scoring) -> Row:
    """With the environment's first observation."""
    prompt = scoring.session.prompt
    return replace(scoring.row, messages=prompt) if prompt else scoring.row


def _covered(component: Component, groups: _Groups) -> _Groups:
    own = ([scoring for scoring in group if component in scoring.components] for group in groups)
    return [group for group in own if group]


class Rewards:
    def __init__(
        self, plan: RewardPlan, pool: ScorerPool, replicas: Mapping[str, RewardReplicas], continues_prompt: bool
    ) -> None:
        self._plan = plan
        self._pool = pool
        self._callers = {each.key("function"): plan.caller(each, pool.traits) for each in plan.function_components}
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
        elif self._pool.traits[component.key("function")].signature.model_arguments:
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

    def reads_environment(self, row: Row) -> bool:
        return any(signature.reads_environment for signature in self._signatures(row).values())

    def reads_turn_rewards(self, row: Row) -> bool:
        """Whether a scorer of the row does. A function that may or may not is refused, since either guess could err."""
        components = self._plan.components_for(row, False)
        for component in components:
            fields = self._plan.judge_fields(component)
            if any(f"extra_info.{name}" in fields for name in TURN_REWARD_FIELDS):
                return True
        functions = [
            key for key, signature in self._signatures(row).items() if signature.takes_from_sample("extra_info")
        ]
        if functions and not any(self._pool.traits[key].names_turn_rewards for key in functions):
            raise LockstepError(
                f"{row.origin}: a tool or an agent gave a reward, but the file of {functions[0]} reads neither "
                f"{' nor '.join(TURN_REWARD_FIELDS)} from extra_info. Set {ROLLOUT}.agent.turn_rewards to score, "
                "which adds such rewards, or to ignore, which leaves them to the function, as verl does."
            )
        return bool(functions)

    def scoring_of(self, row: Row, session: Session, sample: Sample, moment: Moment) -> Scoring:
        """An environment's grade stands alone if no scorer covers the row, or if the user has chosen none."""
        components = self._plan.components_for(row, moment.validating)
        is_chosen = any(component.is_chosen for component in components)
        if session.grade is not None and not (is_chosen and self.can_score(row)):
            components = []
        for component in components:
            if not moment.has_token_ids and component.is_function and self._caller(component).signature.needs_token_ids:
                raise LockstepError(
                    f"{row.origin}: {component.title} reads the response's tokens, but the dump has none. "
                    "Generate the responses again, with trainer.dump_token_ids=true."
                )
        return Scoring(row, session, sample, moment, components)

    async def begin(self, scoring: Scoring) -> None:
        """Runs the components that need only the session."""
        async with asyncio.TaskGroup() as tasks:
            for component in scoring.components:
                if not self._waits(component) and not self._needs_group(component):
                    tasks.create_task(self._run(component, [[scoring]]))

    async def begin_group(self, group: Sequence[Scoring]) -> None:
        """Runs those that need the group."""
        async with asyncio.TaskGroup() as tasks:
            for component in self._plan.function_components:
                if not self._waits(component) and self._needs_group(component):
                    tasks.create_task(self._run(component, _covered(component, [group])))

    async def finish(self, groups: _Groups, free_devices: Callable[[], None]) -> list[Score]:
        """Call when generation has ended. Models on the trainer's devices take turns there."""
        for component in filter(self._waits, self._plan.all_components):
            covered = _covered(component, groups)
            model = self._colocated.get(component.name) if component.model and covered else None
            if model:
                await asyncio.to_thread(free_devices)
                await asyncio.to_thread(model.wake)
            await self._run(component, covered)
            if model:
                await asyncio.to_thread(model.sleep)
        return [self._combined(scoring) for scoring in itertools.chain.from_iterable(groups)]

    def _combined(self, scoring: Scoring) -> Score:
        outcomes = [(component, scoring.outcomes[place]) for place, component in enumerate(scoring.components)]
        if scoring.session.grade is not None:
            outcomes.insert(0, (_GRADE, Score(scoring.session.grade)))
        return combine(outcomes, len(scoring.session.final.response_ids), self._plan.config)

    def _caller(self, component: Component) -> Caller:
        return self._callers[component.key("function")]

    def _signatures(self, row: Row) -> dict[str, Signature]:
        keys = [each.key("function") for each in self._plan.components_for(row, False) if each.is_function]
        return {key: self._callers[key].signature for key in keys}

    def _waits(self, component: Component) -> bool:
        shares_devices = component.model is not None and component.name in self._colocated
        return shares_devices or (component.is_function and self._caller(component).takes_whole_batch)

    def _needs_group(self, component: Component) -> bool:
        return component.is_function and self._caller(component).signature.needs_group

    async def _run(self, component: Component, groups: _Groups) -> None:
        scorings = list(itertools.chain.from_iterable(groups))
        if not scorings:
            return
        async with asyncio.TaskGroup() as tasks:
            if not component.is_function:
                for scoring in scorings:
                    tasks.create_task(self._run_scorer(component, scoring))
                return
            remaining = iter(scorings)
            for call in self._caller(component).calls(groups):
                own = list(itertools.islice(remaining, call.size or 1))
                tasks.create_task(self._run_function(component, call, own))

    async def _run_function(self, component: Component, call: Call, scorings: Sequence[Scoring]) -> None:
        outcomes = await self._pool.score(component.key("function"), call)
        for scoring, outcome in zip(scorings, outcomes, strict=True):
            self._record(component, scoring, outcome)

    async def _run_scorer(self, component: Component, scoring: Scoring) -> None:
        if component.is_rule:
            [outcome] = await self._pool.score(self._plan.verifier_of(scoring.row) or "", _for_verifier(scoring))
        else:
            outcome = await self._scorers[component.name].score(_as_played(scoring), scoring.sample)
        self._record(component, scoring, outcome)

    def _record(self, component: Component, scoring: Scoring, outcome: Outcome) -> None:
        if isinstance(outcome, ScoreFailure) and self._plan.config.on_error == "raise":
            raise LockstepError(
                f"{scoring.row.origin}: {describe_failure(component, outcome)}\n"
                "To go on after such failures, set reward.on_error to drop or to a number."
            )
        scoring.outcomes[scoring.components.index(component)] = outcome
