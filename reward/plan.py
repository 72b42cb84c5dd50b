"""Which scorers a run needs, checked against its rows before anything starts."""

import importlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from configs.components import Component, components_of, served_models
from configs.errors import LockstepError
from configs.schema import ComponentConfig, RewardConfig
from reward.functions import UserFunction, Verifier
from reward.models.classifier import chosen_label
from reward.models.generation import RemoteChat
from reward.models.judge import JudgeRule
from reward.models.spec import RewardModelSpec
from reward.verifiers.registry import known_sources, verifier_for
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

    @classmethod
    def of(
        cls,
        config: RewardConfig,
        train_rows: Sequence[Row],
        val_rows: Sequence[Row],
        may_score_itself: Callable[[Row], bool] = lambda row: False,
    ) -> "RewardPlan":
        models = {section.key: RewardModelSpec.read(section) for section in served_models(config)}
        plan = cls(config, components_of(config), models, judges={}, remote_chats={}, functions={})
        for component in plan.components:
            plan._add(component)
        unscored = set()
        for rows, validating in [(train_rows, False), (val_rows, True)]:
            for row in rows:
                if may_score_itself(row) and not plan.can_score(row):
                    unscored.add(row.data_source)
                elif not plan._is_unanswerable(row):
                    plan._check(row, validating, may_score_itself(row))
        if unscored:
            logger.info("No scorer covers %s, so the agents must give their own scores.", ", ".join(sorted(unscored)))
        sources = {row.data_source for row in [*train_rows, *val_rows]}
        for component in plan.components:
            if sources and not any(map(component.covers, sources)):
                logger.warning("%s matches none of %s.", component.key("data_sources"), ", ".join(sorted(sources)))
        return plan

    def components_for(self, row: Row, validating: bool) -> list[Component]:
        components = [component for component in self.components if component.covers(row.data_source)]
        uses_model = any(each.model or each.config.type == "judge" for each in components)
        has_verifier = any(each.config.type == "builtin" for each in components)
        if validating and self.config.validation_accuracy and uses_model and not has_verifier:
            has_truth = row.ground_truth is not None and not _is_empty(row.ground_truth)
            if has_truth and verifier_for(row.data_source) is not None:
                return [ACCURACY, *components]
        return components

    def can_score(self, row: Row) -> bool:
        if self._is_unanswerable(row):
            return False
        components = self.components_for(row, False)
        if not components:
            return False
        needs_verifier = any(component.config.type == "builtin" for component in components)
        has_verifier = row.ground_truth is not None and verifier_for(row.data_source) is not None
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

    def _is_unanswerable(self, row: Row) -> bool:
        if not _is_empty(row.ground_truth):
            return False
        return any(self._reads_ground_truth(component, row) for component in self.components_for(row, False))

    def _reads_ground_truth(self, component: Component, row: Row) -> bool:
        if component.config.type == "builtin":
            return verifier_for(row.data_source) is not None
        return "ground_truth" in self.judge_fields(component)

    def _add(self, component: Component) -> None:
        config = component.config
        spec = self.models[component.model.key] if component.model else None
        if component.is_function:
            self.functions[component.key("function")] = UserFunction(component.key("function"), config.function)
        elif config.type == "reward_model" and spec:
            chosen_label(spec)  # It refuses a label that the model lacks.
        elif config.type == "judge":
            key = component.key("judge")
            self.judges[key] = JudgeRule(config.judge, key)
            if spec is None:
                self.remote_chats[key] = RemoteChat(config.judge, key, config.reward_model.rollout)
            elif spec.labels:
                raise LockstepError(f"{key} needs a generative model, but {spec.key}.model_path is a classifier.")

    def _check(self, row: Row, validating: bool, has_custom_agent: bool) -> None:
        components = self.components_for(row, validating)
        if not components:
            raise LockstepError(
                f"{row.origin}: none of reward.components covers the data source {row.data_source!r}. "
                "Add it to a component's data_sources."
            )
        for component in components:
            if component.config.type == "judge":
                self.judges[component.key("judge")].check_row(row, has_custom_agent)
            elif component.config.type == "builtin":
                self._add_verifier(component, row)

    def _add_verifier(self, component: Component, row: Row) -> None:
        module = verifier_for(row.data_source)
        if module is None:
            fix = component.key("data_sources") if component.name else "reward.custom_reward_function.path"
            raise LockstepError(
                f"{row.origin}: no built-in scorer covers the data source {row.data_source!r}. Set {fix}.\n"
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
