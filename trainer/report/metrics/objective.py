"""What a run learns from, and which of its metrics therefore say nothing about it."""

import re
from collections.abc import Mapping
from typing import Any

from configs.leaves import leaves_of
from trainer.report.metrics.curves import Curves

_ZERO_ADVANTAGE = re.compile(r"training/(no_gradient_token_ratio|tokens_with_gradient)")
_TRAINING_SCORE = re.compile(r"critic/score/.*")
_FROM_TRAINING_SCORES = re.compile(
    r"(critic|data_source/.*)/score/\w+|reward_extra/(score|acc)/mean|.*/uniform_group_ratio|ledger/.*", re.DOTALL
)
_VALIDATION_SCORE = re.compile(r"val-(core|aux)/.*/(reward|score|acc)/\w+@.*", re.DOTALL)


def is_supervised(curves: Curves) -> bool:
    return "train/loss" in curves or "val/loss" in curves


def _has_teacher(config: Mapping[str, Any]) -> bool:
    return bool(leaves_of(config).get("distillation.enabled"))


def ignores_rewards(config: Mapping[str, Any]) -> bool:
    return _has_teacher(config) and not leaves_of(config).get("distillation.distillation_loss.use_task_rewards", True)


def lacks_training_scores(curves: Curves, config: Mapping[str, Any]) -> bool:
    """A run that ignores rewards may still compute them. If it does not, they are all 0."""
    return ignores_rewards(config) and _are_zero(curves, _TRAINING_SCORE)


def telling_curves(curves: Curves, config: Mapping[str, Any]) -> Curves:
    """Those for the headlines and the opening charts. The search draws the others too."""
    misleading = []
    if _has_teacher(config):  # Its loss gives a gradient whatever the advantage.
        misleading.append(_ZERO_ADVANTAGE)
    if lacks_training_scores(curves, config):
        misleading.append(_FROM_TRAINING_SCORES)
    if ignores_rewards(config) and _are_zero(curves, _VALIDATION_SCORE):
        misleading.append(_VALIDATION_SCORE)
    return {name: curve for name, curve in curves.items() if not any(each.fullmatch(name) for each in misleading)}


def _are_zero(curves: Curves, names: re.Pattern[str]) -> bool:
    return not any(any(curves[name].values) for name in filter(names.fullmatch, curves))
