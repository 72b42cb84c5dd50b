"""Signs in the metrics that a run is not learning what it should."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from configs.leaves import leaves_of
from configs.sections import ACTOR, CRITIC, MODEL, ROLLOUT
from trainer.report.metrics.objective import ignores_rewards

Steps = Sequence[Mapping[str, Any]]  # The metrics of training steps, in order.


class Evidence(NamedTuple):
    text: str
    severity: float  # Ranks the steps at which one symptom held.


@dataclass(frozen=True)
class Symptom:
    title: str
    advice: str
    keys: Sequence[str]  # The page gives their values.
    window: int  # Steps.
    evidence: Callable[[Steps, Steps], Evidence | None]  # From the latest window and the run's first.

    def at(self, steps: Steps, end: int) -> Evidence | None:
        """The evidence after that many of the steps, if there is any."""
        if end < self.window:
            return None
        return self.evidence(steps[end - self.window : end], steps[: self.window])


def _mean(steps: Steps, name: str) -> float:
    """NaN, which passes no comparison, unless every step has it."""
    return fmean(float("nan") if step.get(name) is None else step[name] for step in steps)


def _equal_rewards(latest: Steps, first: Steps) -> Evidence | None:
    score = _mean(latest, "critic/score/min")
    if _mean(latest, "critic/score/max") == score:
        return Evidence(f"Within each of {len(latest)} steps all responses scored the same, {score:.3g} on average.", 2)
    if _mean(latest, "reward/uniform_group_ratio") == 1:
        text = f"For {len(latest)} steps, all responses to a prompt scored the same, so none was better than another."
        return Evidence(text, 1)
    return None


def _truncation(latest: Steps, first: Steps) -> Evidence | None:
    share = _mean(latest, "response_length/clip_ratio")
    if share > 0.5:
        return Evidence(f"{share:.0%} of the responses of {len(latest)} steps reached the limit.", share)
    return None


def _collapse(latest: Steps, first: Steps) -> Evidence | None:
    now = _mean(latest, "actor/entropy")
    before = _mean(first, "actor/entropy")
    if now < min(0.2 * before, 0.2):
        return Evidence(f"It has fallen from {before:.3g} to {now:.3g}.", -now)
    return None


def _mismatch(latest: Steps, first: Steps) -> Evidence | None:
    kl = _mean(latest, "rollout_corr/k3_kl")
    return Evidence(f"Their KL is {kl:.3g} per token.", kl) if kl > 0.02 else None


def _collapsing_routers(latest: Steps, first: Steps) -> Evidence | None:
    """A model may be published with a layer whose load is uneven, so all but an extreme figure must have risen."""
    now = _mean(latest, "actor/moe/concentration/max")
    before = _mean(first, "actor/moe/concentration/max")
    if now > min(before + 0.2, 0.9):
        return Evidence(f"In one layer the load's concentration is {now:.2f} of 1, after {before:.2f} at first.", now)
    return None


def _blind_critic(latest: Steps, first: Steps) -> Evidence | None:
    share = _mean(latest, "critic/vf_explained_var")
    varies = _mean(latest, "critic/returns/max") > _mean(latest, "critic/returns/min")
    is_settled = latest[0].get("training/global_step", 0) > len(latest)  # Every critic starts by explaining nothing.
    if is_settled and varies and share < 0.02:
        return Evidence(f"Its explained variance is {share:.2f} over {len(latest)} steps.", -share)
    return None


def _stragglers(latest: Steps, first: Steps) -> Evidence | None:
    share = _mean(latest, "perf/long_tail_ratio")
    if share > 0.4 and _mean(latest, "timing_s/gen") > 0.3 * _mean(latest, "timing_s/step"):
        return Evidence(
            f"For {share:.0%} of generation, fewer than a tenth of the responses were still running.", share
        )
    return None


SYMPTOMS = [
    Symptom(
        "Every reward is equal",
        "Read some responses, and check reward.custom_reward_function or the data_source. "
        f"If the task is too hard or too easy, change data.train_files or raise {ROLLOUT}.n.",
        [f"{ROLLOUT}.n", f"{ROLLOUT}.temperature"],
        3,
        _equal_rewards,
    ),
    Symptom(
        "Most responses are truncated",
        "Look at data.max_response_length.",
        ["data.max_response_length"],
        3,
        _truncation,
    ),
    Symptom(
        "Entropy is collapsing",
        f"Look at {ACTOR}.optim.lr, entropy_coeff and clip_ratio_high.",
        [f"{ACTOR}.optim.lr", f"{ACTOR}.entropy_coeff", f"{ACTOR}.clip_ratio_high"],
        3,
        _collapse,
    ),
    Symptom(
        "The engine and the trainer disagree",
        f"Look at {ROLLOUT}.top_p, top_k and replay_top_p, its quantization, and trainer.precision; "
        "or correct for it with algorithm.rollout_correction.",
        [f"{ROLLOUT}.top_p", f"{ROLLOUT}.top_k", f"{ROLLOUT}.replay_top_p", "trainer.precision"],
        2,
        _mismatch,
    ),
    Symptom(
        "The routers are collapsing",
        f"Look at {ACTOR}.moe_aux_loss_coeff and optim.lr, or set {MODEL}.freeze_moe_router=true.",
        [f"{ACTOR}.moe_aux_loss_coeff", f"{ACTOR}.optim.lr", f"{MODEL}.freeze_moe_router"],
        3,
        _collapsing_routers,
    ),
    Symptom(
        "The critic explains nothing",
        f"Look at {CRITIC}.optim.lr and trainer.critic_warmup, or do without it: algorithm.adv_estimator=grpo.",
        [f"{CRITIC}.optim.lr", "trainer.critic_warmup"],
        10,
        _blind_critic,
    ),
    Symptom(
        "Generation waits for a few long responses",
        f"Set {ROLLOUT}.long_tail.mode to defer or partial, or raise its extra_ratio.",
        [f"{ROLLOUT}.long_tail.mode", f"{ROLLOUT}.long_tail.extra_ratio"],
        3,
        _stragglers,
    ),
]
LONGEST_WINDOW = max(symptom.window for symptom in SYMPTOMS)


def symptoms_of(config: Mapping[str, Any]) -> list[Symptom]:
    """Without those that the config brings about on purpose."""
    intended = []
    if leaves_of(config).get(f"{ROLLOUT}.ignore_eos"):
        intended.append(_truncation)
    if leaves_of(config).get("trainer.supervised"):
        intended.append(_collapse)
    if ignores_rewards(config):
        intended.append(_equal_rewards)
    return [symptom for symptom in SYMPTOMS if symptom.evidence not in intended]


def is_training(metrics: Mapping[str, Any]) -> bool:
    return "timing_s/step" in metrics
