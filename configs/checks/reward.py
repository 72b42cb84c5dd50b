"""Checks on the `reward` section."""

import math
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from configs.checks.engine import engine_problems
from configs.components import RESERVED_NAMES, Component, ModelSection, components_of, served_models
from configs.replicas import PoolShape
from configs.schema import (
    ComponentConfig,
    JudgeConfig,
    PoolConfig,
    RewardConfig,
    RewardFunctionConfig,
    RewardModelConfig,
    ServerConfig,
)
from configs.schema.setting import changed_keys

_POLICY_ONLY = (
    "val_kwargs",
    "agent",
    "long_tail",
    "multi_turn",
    "checkpoint_engine",
    "max_log_prob_gap",
    "replay_top_p",
    "log_prob_",
)


def reward_problems(reward: RewardConfig, trainer_pool: PoolShape | None) -> Iterator[str]:
    function = reward.custom_reward_function
    if function.path is None and function != RewardFunctionConfig():
        yield "reward.custom_reward_function has a name, a signature or reward_kwargs but no path. Set its path."
    if reward.judge != JudgeConfig() and not reward.judge.is_set:
        yield "reward.judge has settings but no template. Set reward.judge.template or template_path."
    if sum([function.path is not None, reward.judge.is_set, bool(reward.components)]) > 1:
        yield (
            "Only one of reward.custom_reward_function, reward.judge and reward.components can give the reward. "
            "To combine scorers, put them all in reward.components."
        )
    if reward.reward_manager.name == "batch" and function.path is None:
        yield "reward.reward_manager.name=batch needs reward.custom_reward_function.path."
    if reward.reward_kwargs.overlong_buffer_cfg.enable:
        yield from _overlong_problems(reward)
    if isinstance(reward.on_error, float) and not math.isfinite(reward.on_error):
        yield "reward.on_error must be raise, drop or a finite number."
    if reward.sandbox_fusion.url is not None and not _is_web_address(reward.sandbox_fusion.url):
        yield "reward.sandbox_fusion.url must start with http:// or https://, and normally ends in /run_code."
    models = served_models(reward)
    if reward.reward_model.enable and "reward.reward_model" not in [model.key for model in models]:
        yield "reward.reward_model.enable is true, but no scorer would use that model. Turn it off."
    for component in components_of(reward):
        yield from _component_problems(component)
    for model in models:
        yield from _model_problems(model, trainer_pool)


def _overlong_problems(reward: RewardConfig) -> Iterator[str]:
    overlong = reward.reward_kwargs.overlong_buffer_cfg
    if reward.reward_manager.name != "dapo":
        yield "reward.reward_kwargs.overlong_buffer_cfg.enable needs reward.reward_manager.name=dapo."
    if not overlong.len:
        yield "reward.reward_kwargs.overlong_buffer_cfg.len is 0. Give the penalty some tokens, or turn it off."
    if overlong.len > reward.reward_kwargs.max_resp_len:
        yield (
            f"reward.reward_kwargs.overlong_buffer_cfg.len={overlong.len} is more than "
            f"reward.reward_kwargs.max_resp_len={reward.reward_kwargs.max_resp_len}. Lower it."
        )


def _component_problems(component: Component) -> Iterator[str]:
    config = component.config
    kind = config.type
    if component.name is not None:
        if kind is None:
            yield f"{component.key('type')} is not set: builtin, function, batch_function, reward_model or judge."
            return
        if component.name in RESERVED_NAMES or not re.fullmatch(r"[\w-]+", component.name):
            yield (
                f"reward.components.{component.name}: the name labels its metrics, so it must be letters, digits, _ "
                f"and -, and none of {', '.join(RESERVED_NAMES)}."
            )
        if not math.isfinite(config.weight):
            yield f"{component.key('weight')} must be finite."
        yield from _unread_section_problems(component)
    if component.is_function and config.function.path is None:
        yield f"{component.key('function')}.path is not set."
    if kind == "reward_model" and component.model is None:
        yield f"{component.key('reward_model')}.model_path is not set, and reward.reward_model.enable is false."
    if kind == "judge":
        yield from _judge_problems(config.judge, component.key("judge"), component.model is not None)


def _unread_section_problems(component: Component) -> Iterator[str]:
    config = component.config
    kind = config.type
    is_remote_judge = kind == "judge" and config.judge.url is not None
    has_own_model = kind != "builtin" and bool(config.reward_model.model_path)
    reads = {
        "function": component.is_function,
        "judge": kind == "judge",
        "reward_model": is_remote_judge or has_own_model,
    }
    for section in changed_keys(config, ComponentConfig()):
        if not reads.get(section, True):
            lacks = " without its own model_path" if section == "reward_model" and kind != "builtin" else ""
            yield f"{component.key(section)} does nothing in a component of type {kind}{lacks}. Remove it."


def _judge_problems(judge: JudgeConfig, key: str, has_model: bool) -> Iterator[str]:
    if (judge.template is None) == (judge.template_path is None):
        yield f"{key} needs either template or template_path."
    if judge.url is None:
        if not has_model:
            yield f"{key} has no model. Set reward.reward_model.enable and model_path, or {key}.url."
        if judge.model or judge.api_key_env or judge.extra_body:
            yield f"{key}.model, api_key_env and extra_body are for a URL. Set {key}.url, or remove them."
    elif not _is_web_address(judge.url) or "@" in urlsplit(judge.url).netloc:
        yield f"{key}.url must start with http:// or https://, and hold no password. Name a key in api_key_env."
    elif not judge.model:
        yield f"{key}.model is not set. Give the name that the URL knows the model by."
    yield from _verdict_problems(judge, key)


def _verdict_problems(judge: JudgeConfig, key: str) -> Iterator[str]:
    try:
        if re.compile(judge.pattern).groups > 1:
            yield f"{key}.pattern has several groups. Keep the one around the verdict, and write the others as (?:...)."
    except re.error as error:
        yield f"{key}.pattern is not a regular expression: {error}."
    for verdict, score in judge.choices.items():
        if isinstance(verdict, bool):
            yield f"{key}.choices: YAML read a verdict such as yes or no as {verdict}. Put it in quotes."
        elif type(score) not in (int, float) or not math.isfinite(score):
            yield f"{key}.choices.{verdict} must be a finite number, but got {score!r}."
    if judge.choices and judge.pattern == JudgeConfig().pattern and not all(map(_is_number, judge.choices)):
        yield f"{key}.choices needs a {key}.pattern that finds those verdicts. The default one finds numbers."
    if judge.score_range and judge.score_range[0] > judge.score_range[1]:
        yield f"{key}.score_range must be [lowest, highest]."


def _model_problems(model: ModelSection, trainer_pool: PoolShape | None) -> Iterator[str]:
    key, config = model
    if not config.model_path:
        yield f"{key}.model_path is not set. Give a Hugging Face model id or folder."
    if config.rollout.load_format == "dummy":
        yield f"{key}.rollout.load_format=dummy would score with random weights. Use auto."
    pool = PoolShape(config.nnodes, config.n_gpus_per_node, key) if config.enable_resource_pool else trainer_pool
    yield from engine_problems(config.rollout, f"{key}.rollout", pool)


def idle_reward_keys(reward: RewardConfig) -> Iterator[tuple[str, list[str]]]:
    """Reasons, each with the keys that were set in vain because of it."""
    if not reward.reward_model.enable:
        unread = set(changed_keys(reward.reward_model, RewardModelConfig()))
        if reward.judge.url:  # It samples by that section.
            unread.discard("rollout")
        yield "reward.reward_model.enable is false", [f"reward.reward_model.{name}" for name in sorted(unread)]
    for model in served_models(reward):
        yield from _idle_model_keys(model)


def _idle_model_keys(model: ModelSection) -> Iterator[tuple[str, list[str]]]:
    key, config = model
    defaults = RewardModelConfig()
    for_pools = changed_keys(config.rollout, PoolConfig())
    yield f"{key} itself has the pool's keys", [f"{key}.rollout.{name}" for name in for_pools]
    for_policy = [name for name in changed_keys(config.rollout, defaults.rollout) if name.startswith(_POLICY_ONLY)]
    yield "they are the policy's", [f"{key}.rollout.{name}" for name in for_policy]
    if config.rollout.name == "embedded":
        for_servers = set(changed_keys(config.rollout, ServerConfig())) - {"dtype", "free_cache_engine"}
        yield "the engine is embedded", [f"{key}.rollout.{name}" for name in sorted(for_servers)]
    if not config.enable_resource_pool:
        sizes = [name for name in changed_keys(config, defaults) if name in ("nnodes", "n_gpus_per_node")]
        yield f"{key}.enable_resource_pool is false", [f"{key}.{name}" for name in sizes]


def _is_web_address(url: str) -> bool:
    return re.match(r"https?://(\[[\da-fA-F:]+\]|[^\s/\[\]])+(/|$)", url) is not None


def _is_number(verdict: object) -> bool:
    return re.fullmatch(r"-?\d+(\.\d+)?", str(verdict)) is not None
