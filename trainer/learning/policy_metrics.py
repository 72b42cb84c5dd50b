"""Entropy, and how far the engine is from the trainer, over the actions that the actor ran."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from trainer.step_log import Metrics
from workers.tokens.arrays import Floats, segment_sums
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ROLLOUT_LOG_PROBS

_BLOCK_SEQUENCES = 256  # A step can have 10^8 actions, so nothing is computed for all of them at once.


def policy_metrics(batch: TokenBatch, log_probs: Floats, entropy: Floats) -> Metrics:
    ran = ~np.isnan(log_probs)
    metrics = Metrics()
    if ran.any():
        metrics["actor/entropy"] = float(entropy.mean(dtype=np.float64, where=ran))
    sums, largest_gap = _sequence_sums(batch, log_probs)
    count = sums["count"].sum()
    metrics["training/rollout_probs_diff_valid"] = int(count > 0)
    if not count:
        return metrics
    mean = {name: values.sum() / count for name, values in sums.items()}
    metrics |= {
        "training/rollout_probs_diff_max": largest_gap,
        "training/rollout_probs_diff_mean": mean["gap"],
        "training/rollout_probs_diff_std": np.sqrt(max(mean["gap2"] - mean["gap"] ** 2, 0) * count / max(count - 1, 1)),
    }
    our_variance = mean["p2"] - mean["p"] ** 2
    their_variance = mean["q2"] - mean["q"] ** 2
    if min(our_variance, their_variance) > 1e-14:
        correlation = (mean["pq"] - mean["p"] * mean["q"]) / np.sqrt(our_variance * their_variance)
        metrics["training/rollout_actor_probs_pearson_corr"] = float(np.clip(correlation, -1, 1))
    return metrics | _divergence_metrics(sums, mean)


def _divergence_metrics(sums: dict[str, Floats], mean: dict[str, float]) -> Metrics:
    compared = sums["count"] > 0
    ours = sums["ours"][compared]
    theirs = sums["theirs"][compared]
    counts = sums["count"][compared]
    our_log_ppl = -ours / counts
    their_log_ppl = -theirs / counts
    log_ppl_gap = our_log_ppl - their_log_ppl
    mismatch = {
        "kl": mean["theirs"] - mean["ours"],
        "k3_kl": mean["k3"],
        "training_ppl": np.exp(our_log_ppl).mean(),
        "training_log_ppl": our_log_ppl.mean(),
        "rollout_ppl": np.exp(their_log_ppl).mean(),
        "rollout_log_ppl": their_log_ppl.mean(),
        "log_ppl_diff": log_ppl_gap.mean(),
        "log_ppl_abs_diff": np.abs(log_ppl_gap).mean(),
        "log_ppl_diff_max": log_ppl_gap.max(),
        "log_ppl_diff_min": log_ppl_gap.min(),
        "ppl_ratio": np.exp(log_ppl_gap).mean(),
        "chi2_token": mean["chi2"],
        "chi2_seq": np.expm1(2 * (ours - theirs).clip(-20, 20)).mean(),
    }
    return {f"rollout_corr/{name}": value for name, value in mismatch.items()}


def _sequence_sums(batch: TokenBatch, log_probs: Floats) -> tuple[dict[str, Floats], float]:
    """Per sequence, over the actions that both sides have. p is the trainer's probability, and q the engine's."""
    offsets = batch.action_offsets
    largest_gap = 0.0
    blocks: dict[str, list[Floats]] = defaultdict(list, count=[np.empty(0)])
    for first, last in pairwise([*range(0, len(offsets) - 1, _BLOCK_SEQUENCES), len(offsets) - 1]):
        own = slice(offsets[first], offsets[last])
        ours = log_probs[own].astype(np.float64)
        theirs = batch.columns[ROLLOUT_LOG_PROBS][own].astype(np.float64)
        log_ratio = ours - theirs
        p = np.exp(ours)
        q = np.exp(theirs)
        compared = ~np.isnan(log_ratio)
        gap = np.abs(p - q)
        terms = {"count": compared, "ours": ours, "theirs": theirs, "gap": gap, "gap2": gap**2}
        terms |= {"p": p, "q": q, "p2": p**2, "q2": q**2, "pq": p * q}
        terms |= {"k3": np.expm1(log_ratio) - log_ratio, "chi2": np.expm1(2 * log_ratio.clip(-20, 20))}
        for name, values in terms.items():
            blocks[name].append(segment_sums(np.where(compared, values, 0.0), offsets[first : last + 1] - own.start))
        largest_gap = max(largest_gap, gap.max(initial=0, where=compared))
    return {name: np.concatenate(parts) for name, parts in blocks.items()}, largest_gap
