"""Which scorers a run needs, checked against its rows before anything starts."""

import importlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from configs.components import Component, components_of, scorer_component, served_models
from configs.errors import LockstepError
from configs.schema import ComponentConfig, RewardConfig
from reward.calls.arguments import Caller
from reward.functions import Traits, UserFunction, Verifier
from reward.models.classifier import chosen_label
from reward.models.generation import RemoteChat
from reward.models.judge import JudgeRule
from reward.models.spec import RewardModelSpec
from reward.verifiers.registry import known_sources, known_verifiers, verifier_for, verifier_named
from rollout.prompts import Row

logger = logging.getLogger("lockstep")

# Gives validation an accuracy where a model helps to give the reward.
ACCURACY = Component(None, ComponentConfig("builtin", weight=0.0), None)


@dataclass
class RewardPlan:
    config: RewardConfig
    components: list[Component]
    models: dict[str, RewardModelSpec]  # By the key of their section, like the next three.
    judges: dict[str, JudgeRule]
    remote_chats: dict[str, RemoteChat]
    functions: dict[str, UserFunction | Verifier]  # A verifier goes by its module.
    scorers: dict[str, Component] = field(default_factory=dict)  # Those that data files name, by that name.
    columns: dict[str, None] = field(default_factory=dict)  # The names that any row has, in order.

    @classmethod
    def of(
        cls,
        config: RewardConfig,
        train_rows: Sequence[Row],
        val_rows: Sequence[Row],
        may_score_itself: Callable[[Row], bool] = lambda row: False,
        needs_scores: bool = True,
    ) -> "RewardPlan":
        models = {section.key: RewardModelSpec.read(section) for section in served_models(config)}
        plan = cls(config, components_of(config), models, judges={}, remote_chats={}, functions={})
        for component in plan.components:
            plan._add(component)
        unscored = set()
        for rows, validating in [(train_rows, False), (val_rows, True)]:
            for row in rows:
                plan._note(row)
                if (may_score_itself(row) or not needs_scores) and not plan.can_score(row):
                    unscored.add(row.data_source)
                elif not plan._is_unanswerable(row):
                    plan._check(row, validating, may_score_itself(row))
        if unscored:
            sources = ", ".join(sorted(unscored))
            outcome = "must come from the agent or the environment" if needs_scores else "are left blank"
            logger.info("No scorer covers %s, so the scores %s.", sources, outcome)
        plan._warn_of_idle_components([*train_rows, *val_rows])
        plan._warn_of_blind_models([*train_rows, *val_rows])
        return plan

    @property
    def all_components(self) -> list[Component]:
        """With the scorers that only data files name."""
        return [*self.components, *(component for component in self.scorers.values() if component.scorer)]

    @property
    def function_components(self) -> list[Component]:
        return [component for component in self.all_components if component.is_function]

    def caller(self, component: Component, traits: Mapping[str, Traits]) -> Caller:
        signature = traits[component.key("function")].signature
        return Caller(signature, self.columns, component.config.type == "batch_function" or signature.style == "batch")

    def covers(self, component: Component, row: Row) -> bool:
        if row.scorer is not None:
            return component is self.scorers[row.scorer]
        return component.scorer is None and component.covers(row.data_source)

    def verifier_of(self, row: Row) -> str | None:
        if row.scorer is not None and row.scorer not in self.config.components:
            return verifier_named(row.scorer)
        return verifier_for(row.data_source)

    def components_for(self, row: Row, validating: bool) -> list[Component]:
        if row.scorer is not None:
            components = [self.scorers[row.scorer]]
        else:
            components = [component for component in self.components if component.covers(row.data_source)]
        uses_model = any(each.model or each.config.type == "judge" for each in components)
        has_verifier = any(each.config.type == "builtin" for each in components)
        if validating and self.config.validation_accuracy and uses_model and not has_verifier:
            has_truth = row.ground_truth is not None and not _is_empty(row.ground_truth)
            if has_truth and self.verifier_of(row) is not None:
                return [ACCURACY, *components]
        return components

    def can_score(self, row: Row) -> bool:
        if self._is_unanswerable(row):
            return False
        components = self.components_for(row, False)
        if not components:
            return False
        needs_verifier = any(component.config.type == "builtin" for component in components)
        has_verifier = row.ground_truth is not None and self.verifier_of(row) is not None
        return has_verifier or not needs_verifier

    def answerable(self, rows: list[Row], may_score_itself: Callable[[Row], bool] = lambda row: False) -> list[Row]:
        """Without the rows whose scorer needs a ground truth that is empty. Public data sets have a few."""
        left_out = [row for row in rows if self._is_unanswerable(row) and not may_score_itself(row)]
        if not left_out:
            return rows
        found = f"{len(left_out)} of {len(rows)} row(s) have an empty ground truth, first {left_out[0].origin}"
        if len(left_out) > len(rows) / 2:
            raise LockstepError(f"{found}. Fill in reward_model.ground_truth, or use a scorer that needs none.")
        logger.warning(f"{found}. No response to them can be scored, so they are left out.")
        left_out_ids = {id(row) for row in left_out}
        return [row for row in rows if id(row) not in left_out_ids]

    def judge_fields(self, component: Component) -> list[str]:
        if component.config.type != "judge":
            return []
        return self.judges[component.key("judge")].fields

    def _warn_of_idle_components(self, rows: Sequence[Row]) -> None:
        sources = {row.data_source for row in rows if row.scorer is None}
        for component in self.components:
            if not rows or component in self.scorers.values() or any(map(component.covers, sources)):
                continue
            if sources:
                logger.warning("%s matches none of %s.", component.key("data_sources"), ", ".join(sorted(sources)))
            elif component.is_chosen:
                logger.warning("Every data file names a scorer of its own, so %s scores no row.", component.title)

    def _is_unanswerable(self, row: Row) -> bool:
        if not _is_empty(row.ground_truth):
            return False
        return any(self._reads_ground_truth(component, row) for component in self.components_for(row, False))

    def _reads_ground_truth(self, component: Component, row: Row) -> bool:
        if component.config.type == "builtin":
            return self.verifier_of(row) is not None
        return "ground_truth" in self.judge_fields(component)

    def _note(self, row: Row) -> None:
        if not row.columns.keys() <= self.columns.keys():
            self.columns |= dict.fromkeys(row.columns)
        if row.scorer is not None and row.scorer not in self.scorers:
            self.scorers[row.scorer] = self._scorer_called(row.scorer, row.origin)

    def _scorer_called(self, name: str, origin: str) -> Component:
        for component in self.components:
            if component.name == name:
                return component
        component = scorer_component(name)
        if not component.is_function and verifier_named(name) is None:
            raise LockstepError(
                f"{origin}: its file names the scorer {name!r}, and there is none. Give FILE.py:FUNCTION, a built-in "
                f"scorer ({known_verifiers()}), or one of reward.components "
                f"({', '.join(self.config.components) or 'there are none'})."
            )
        self._add(component)
        return component

    def _add(self, component: Component) -> None:
        config = component.config
        spec = self.models[component.model.key] if component.model else None
        if component.is_function:
            key = component.key("function")
            self.functions[key] = UserFunction(key, config.function, config.type == "batch_function")
        elif config.type == "reward_model" and spec:
            chosen_label(spec)  # It refuses a label that the model lacks.
        elif config.type == "judge":
            key = component.key("judge")
            self.judges[key] = JudgeRule(config.judge, key)
            if spec is None:
                self.remote_chats[key] = RemoteChat(config.judge, key, config.reward_model.rollout)
            elif spec.labels:
                raise LockstepError(f"{key} needs a generative model, but {spec.key}.model_path is a classifier.")
            elif self.judges[key].shows_images:
                self.models[spec.key] = spec.seeing_images(f"{key}: the template has {{images}}")

    def _check(self, row: Row, validating: bool, has_custom_agent: bool) -> None:
        components = self.components_for(row, validating)
        if not components:
            raise LockstepError(
                f"{row.origin}: none of reward.components covers the data source {row.data_source!r}. "
                "Add it to a component's data_sources."
            )
        for component in components:
            if row.ground_truth_problem and self._reads_ground_truth(component, row):
                raise LockstepError(f"{row.origin}: {row.ground_truth_problem}")
            if component.config.type == "judge":
                self.judges[component.key("judge")].check_row(row, has_custom_agent)
                self._check_image_count(component, row)
            elif component.config.type == "builtin":
                self._add_verifier(component, row)

    def _check_image_count(self, component: Component, row: Row) -> None:
        model = component.model.config if component.model else component.config.reward_model
        limit = model.rollout.limit_images
        if limit is not None and self.judges[component.key("judge")].shows_images and len(row.pictures) > limit:
            raise LockstepError(
                f"{row.origin}: there are {len(row.pictures)} images, and the limit_images of {component.title} is "
                f"{limit}. Raise it, or remove the row."
            )

    def _warn_of_blind_models(self, rows: Sequence[Row]) -> None:
        for component in self.components:
            judge = self.judges.get(component.key("judge"))
            is_blind = component.config.type == "reward_model" or (judge and not judge.shows_images)
            if is_blind and any(row.pictures and self.covers(component, row) for row in rows):
                fix = " Put {images} into its template to show them." if judge else ""
                logger.warning("Rows have images, and %s reads only their text.%s", component.title, fix)

    def _add_verifier(self, component: Component, row: Row) -> None:
        module = self.verifier_of(row)
        if module is None:
            fix = component.key("data_sources") if component.name else "reward.custom_reward_function.path"
            raise LockstepError(
                f"{row.origin}: no built-in scorer covers the data source {row.data_source!r}. Set {fix}, or name a "
                "source that has one in data.default_data_source. An environment grades its rows if it has a method "
                "get_reward.\n"
                f"There are scorers for {known_sources()}."
            )
        way_out = " To validate without it, set reward.validation_accuracy=false." if component is ACCURACY else ""
        if row.ground_truth is None:
            raise LockstepError(f"{row.origin}: reward_model.ground_truth is null, and the built-in scorer needs it.")
        try:
            importlib.import_module(module).check_ground_truth(row.ground_truth)
        except ValueError as error:
            raise LockstepError(
                f"{row.origin}: the built-in scorer cannot use reward_model.ground_truth. {error}{way_out}"
            ) from None
        if module not in self.functions:
            self.functions[module] = Verifier(module, self.config)


def _is_empty(truth: Any) -> bool:
    """Blank text, or a list of answers that has none, also as a search problem's `target`."""
    if isinstance(truth, Mapping) and truth.keys() == {"target"}:
        truth = truth["target"]
    answers = truth if isinstance(truth, list | tuple) else [truth]
    return all(isinstance(answer, str) and not answer.strip() for answer in answers)
