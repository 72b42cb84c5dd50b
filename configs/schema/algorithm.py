"""The `algorithm` section."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from configs.schema.curriculum import CurriculumConfig
from configs.schema.models import KLEstimator
from configs.schema.setting import FunctionPath, setting

EstimatorName = Literal[
    "gae",
    "grpo",
    "grpo_passk",
    "rloo",
    "reinforce_plus_plus",
    "reinforce_plus_plus_baseline",
    "remax",
    "opo",
    "gpg",
    "gdpo",
]
_RULES = [
    *(f"{scope}_{estimator}" for scope in ("token", "seq_sum", "seq_mean") for estimator in ("k1", "k2", "k3")),
    "seq_max_k2",
    "seq_max_k3",
]


@dataclass(frozen=True)
class KLControlConfig:
    type: Literal["fixed", "adaptive"] = setting("fixed", "adaptive steers the coefficient towards target_kl")
    kl_coef: float = setting(0.001, "Weight of the KL penalty in the reward", at_least=0)
    target_kl: float = setting(0.1, "The mean KL per token to steer towards", above=0)
    horizon: int = setting(10000, "Responses over which the coefficient moves by at most 20%", at_least=1)


@dataclass(frozen=True)
class FilterGroupsConfig:
    enable: bool = setting(False, "Drop the groups whose metric is constant, and draw prompts until the batch is full")
    metric: str | None = setting(None, "A reward extra such as acc; null or seq_reward: the reward itself")
    max_num_gen_batches: int = setting(
        0, "The run stops after this many rounds; if not positive, after an epoch or ten batches, whichever is more"
    )
    gen_batch_size: int | None = setting(None, "Prompts per round; null: data.train_batch_size", at_least=1)

    def round_size(self, batch_size: int, epoch_size: int) -> int:
        return min(self.gen_batch_size or batch_size, epoch_size)


class RejectionRule(NamedTuple):
    name: str
    lowest: float
    highest: float


@dataclass(frozen=True)
class CorrectionConfig:
    rollout_is: Literal["token", "sequence"] | None = setting(
        None, "Weigh the loss by the trainer's over the engine's probability"
    )
    rollout_is_threshold: str = setting("2.0", "A number caps a weight; lo_hi makes one outside that range 0")
    rollout_is_batch_normalize: bool = setting(False, "Divide the weights by their mean")
    rollout_rs: str | None = setting(None, f"Rejection rules, with commas between: {', '.join(_RULES)}")
    rollout_rs_threshold: str | None = setting(None, "One for each rule, or one for all. A k1 rule also takes lo_hi")
    bypass_mode: bool = setting(False, "Take the engine's log-probs as the old ones")
    loss_type: Literal["ppo_clip", "reinforce"] = setting(
        "ppo_clip", "With bypass_mode: loss_mode as it is, or -w A log p"
    )

    @property
    def is_on(self) -> bool:
        return bool(self.rollout_is or self.rollout_rs or self.bypass_mode)

    @property
    def weighs(self) -> bool:
        """In a bypass, the clipped ratio holds the importance weight already."""
        return self.rollout_is is not None and not (self.bypass_mode and self.loss_type == "ppo_clip")

    @property
    def reinforces(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    @property
    def weight_range(self) -> tuple[float | None, float]:
        return _read_range(self.rollout_is_threshold, "rollout_is_threshold")

    @property
    def rules(self) -> list[RejectionRule]:
        """A ValueError's text starts with the key at fault."""
        names = _split(self.rollout_rs)
        limits = _split(self.rollout_rs_threshold)
        unknown = [name for name in names if name not in _RULES]
        if unknown:
            raise ValueError(f"rollout_rs has {unknown[0]!r}, but the rules are {', '.join(_RULES)}")
        if names and len(limits) not in (1, len(names)):
            raise ValueError(f"rollout_rs_threshold needs one value, or one for each of the {len(names)} rule(s)")
        return [_rule(name, limits[place % len(limits)]) for place, name in enumerate(names)]


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: EstimatorName | FunctionPath = setting("gae", "gae is PPO with a critic; or file.py:function")
    gamma: float = setting(1.0, "The discount of gae and reinforce_plus_plus", at_least=0, at_most=1)
    lam: float = setting(1.0, "GAE's lambda", at_least=0, at_most=1)
    norm_adv_by_std_in_grpo: bool = setting(True, "false is Dr. GRPO")
    gdpo_reward_keys: tuple[str, ...] = setting((), "The reward extras that gdpo normalises one by one")
    gdpo_reward_weights: tuple[float, ...] = setting((), "Their weights; empty: all 1")
    estimator_kwargs: Mapping[str, Any] = setting({}, "Values for the parameters of your own estimator")
    use_kl_in_reward: bool = setting(False, "Subtract the KL to the reference from each token's reward")
    kl_penalty: KLEstimator = setting("kl", "Its estimator")
    kl_ctrl: KLControlConfig = KLControlConfig()
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    rollout_correction: CorrectionConfig = CorrectionConfig()

    @property
    def is_users(self) -> bool:
        """Whether the estimator is the user's own."""
        return ":" in self.adv_estimator


def _split(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def _rule(name: str, limit: str) -> RejectionRule:
    low, high = _read_range(limit, "rollout_rs_threshold")
    if not name.endswith("k1"):
        if low is not None:
            raise ValueError(f"rollout_rs_threshold must be one number for {name}, but is {limit!r}")
        return RejectionRule(name, -math.inf, high)
    if low is None and high < 1:
        raise ValueError(f"rollout_rs_threshold bounds a ratio for {name}, so {limit} would reject every token")
    if low is None:
        low = 1 / high
    return RejectionRule(name, math.log(low) if low else -math.inf, math.log(high))


def _read_range(text: str, key: str) -> tuple[float | None, float]:
    try:
        *lows, high = map(float, text.split("_"))
    except ValueError:
        lows, high = [], math.nan
    if len(lows) > 1 or not (high > 0 and all(0 <= low <= high for low in lows)):
        raise ValueError(f"{key} must be a positive number, or lo_hi such as 0.5_2.0, but is {text!r}")
    return (lows[0] if lows else None), high
