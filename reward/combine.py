"""Makes one reward of the components' outcomes."""

import math
from collections.abc import Sequence
from typing import Any

from configs.components import Component
from configs.schema import RewardConfig, RewardManagerKwargsConfig
from reward.score import NotApplicable, Outcome, Score, ScoreFailure


def describe_failure(component: Component, failure: ScoreFailure) -> str:
    return f"{component.title} {failure.reason}"


def combine(outcomes: Sequence[tuple[Component, Outcome]], response_length: int, config: RewardConfig) -> Score:
    """If any component failed, `on_error` decides the whole reward. The others' extras stay."""
    scores = [(component, outcome) for component, outcome in outcomes if isinstance(outcome, Score)]
    failures = [(component, outcome) for component, outcome in outcomes if isinstance(outcome, ScoreFailure)]
    extras = _extras(outcomes)
    truncated = any(score.truncated for _, score in scores)
    if failures:
        fallback = config.on_error if isinstance(config.on_error, float) else 0.0
        error = describe_failure(*failures[0])
        return Score(fallback, extras, truncated, error=error, dropped=config.on_error == "drop")
    declined = any(isinstance(outcome, NotApplicable) for _, outcome in outcomes)
    if declined and not any(component.config.weight for component, _ in scores):
        return Score(0.0, extras, truncated, dropped=True, applies=False)
    total = math.fsum(component.config.weight * score.value for component, score in scores)
    overlong = config.reward_kwargs.overlong_buffer_cfg
    penalty = overlong_penalty(response_length, config.reward_kwargs) if overlong.enable else 0.0
    if overlong.enable and overlong.log:
        extras["overlong_reward"] = -penalty if penalty else 0.0  # Never -0.0.
        extras["overlong"] = penalty > 0
    return Score(total - penalty, extras, truncated, penalty=penalty)


def overlong_penalty(length: int, config: RewardManagerKwargsConfig) -> float:
    buffer = config.overlong_buffer_cfg
    free_length = config.max_resp_len - buffer.len
    return buffer.penalty_factor * max(0, length - free_length) / buffer.len


def _extras(outcomes: Sequence[tuple[Component, Outcome]]) -> dict[str, Any]:
    """A named component's score and extras go under its name. `acc` and `pred` are the first ones that are given."""
    extras: dict[str, Any] = {}
    has_failure = False  # A component that failed might have given the first `acc`.
    for component, outcome in outcomes:
        own = {key: value for key, value in outcome.extras.items() if key != "score"}
        if component.name is None:
            extras |= outcome.extras if component.config.weight else own
        else:
            if isinstance(outcome, Score):
                extras[component.name] = outcome.value
            elif isinstance(outcome, NotApplicable):
                extras[component.name] = None
            extras |= {f"{component.name}/{key}": value for key, value in own.items()}
            if "acc" in own and "acc" not in extras and not has_failure:
                extras |= {key: own[key] for key in ("acc", "pred") if key in own}
        if isinstance(outcome, ScoreFailure):
            has_failure = True
    return extras
