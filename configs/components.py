"""The reward as a list of components, whether `reward.components` gives them or the keys for a single scorer do."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from configs.schema import ComponentConfig, Config, RewardConfig, RewardFunctionConfig, RewardModelConfig

RESERVED_NAMES = ("acc", "pred", "score", "reward")  # They label other metrics.


class ModelSection(NamedTuple):
    key: str
    config: RewardModelConfig


@dataclass(frozen=True)
class Component:
    name: str | None  # None if it is the whole reward.
    config: ComponentConfig
    model: ModelSection | None  # The served model that it may use.
    scorer: str | None = None  # If a data file named it, and not the `reward` section.

    def key(self, section: str) -> str:
        """Where the user set one of its sections."""
        if self.scorer is not None:
            return f"scorer[{self.scorer}]"
        if self.name is not None:
            return f"reward.components.{self.name}.{section}"
        return "reward.custom_reward_function" if section == "function" else f"reward.{section}"

    @property
    def title(self) -> str:
        if self.scorer is not None:
            return f"the scorer {self.scorer}"
        if self.name is not None:
            return f"the reward component {self.name}"
        titles = {"builtin": "the built-in scorer", "reward_model": "the reward model", "judge": "the judge"}
        return titles.get(self.config.type or "", "the reward function")

    @property
    def is_chosen(self) -> bool:
        """False for the built-in verifiers of a run that sets no reward."""
        return self.name is not None or self.scorer is not None or self.config.type != "builtin"

    @property
    def is_function(self) -> bool:
        return self.config.type in ("function", "batch_function")

    @property
    def is_rule(self) -> bool:
        return self.is_function or self.config.type == "builtin"

    def covers(self, data_source: str) -> bool:
        patterns = self.config.data_sources
        return not patterns or any(data_source == each or fnmatchcase(data_source, each) for each in patterns)


def components_of(reward: RewardConfig) -> list[Component]:
    configs = reward.components.items() or [(None, _single_scorer(reward))]
    return [Component(name, config, _model_of(name, config, reward)) for name, config in configs]


def scorer_component(scorer: str) -> Component:
    """For a data file's own scorer that is none of `reward.components`: FILE:FUNCTION, or else a built-in one."""
    location, _, name = scorer.rpartition(":")
    if not location:
        return Component(None, ComponentConfig("builtin"), None, scorer)
    return Component(None, ComponentConfig("function", function=RewardFunctionConfig(location, name)), None, scorer)


def reward_locations(config: Config) -> list[str]:
    """Where the run's reward functions are."""
    components = [*components_of(config.reward), *map(scorer_component, config.data.scorers)]
    return [component.config.function.path for component in components if component.config.function.path]


def _model_of(name: str | None, config: ComponentConfig, reward: RewardConfig) -> ModelSection | None:
    """The component's own, or else the one that all share."""
    is_remote_judge = config.type == "judge" and config.judge.url is not None
    if config.type == "builtin" or is_remote_judge:
        return None
    if name is not None and config.reward_model.model_path:
        return ModelSection(f"reward.components.{name}.reward_model", config.reward_model)
    if reward.reward_model.enable:
        return ModelSection("reward.reward_model", reward.reward_model)
    return None


def served_models(reward: RewardConfig) -> list[ModelSection]:
    """Each once, however many components use it."""
    by_key = {component.model.key: component.model for component in components_of(reward) if component.model}
    return list(by_key.values())


def _single_scorer(reward: RewardConfig) -> ComponentConfig:
    """By verl's order of precedence."""
    if reward.custom_reward_function.path is not None:
        is_batch = reward.reward_manager.name == "batch"
        return ComponentConfig("batch_function" if is_batch else "function", function=reward.custom_reward_function)
    if reward.judge.is_set:
        return ComponentConfig("judge", reward_model=reward.reward_model, judge=reward.judge)
    return ComponentConfig("reward_model" if reward.reward_model.enable else "builtin")
