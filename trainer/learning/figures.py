"""The metrics of a step's rewards, advantages and balance, under verl's names."""

from collections.abc import Sequence

import numpy as np

from trainer.learning.experience import Experience
from trainer.step_log import Metrics, spread
from workers.roles.handles import PassResult
from workers.tokens.arrays import Bools, Floats, Ints, segment_sums
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ADVANTAGES, OLD_VALUES, RETURNS, Columns


def reward_metrics(experience: Experience, rewards: Floats, columns: Columns) -> Metrics:
    """`rewards` are those of all actions, and `columns` those of the ones that were not rejected."""
    returns = columns[RETURNS]
    values = columns.get(OLD_VALUES)
    metrics = {
        **spread("critic/score", experience.scores[experience.acted]),
        **spread("critic/rewards", segment_sums(rewards, experience.action_offsets)[experience.acted]),
        **spread("critic/advantages", columns[ADVANTAGES]),
        **spread("critic/returns", returns),
    }
    if values is not None:
        metrics |= spread("critic/values", values)
        if len(values) > 1:
            metrics["critic/vf_explained_var"] = 1 - (returns - values).var(ddof=1) / (returns.var(ddof=1) + 1e-5)
    return metrics


def gradient_metrics(batch: TokenBatch, needs_advantage: bool) -> Metrics:
    """`needs_advantage`: only the policy loss teaches, and so an action whose advantage is 0 gives no gradient."""
    per_sequence: Floats | Ints = batch.action_counts
    if needs_advantage:
        per_sequence = batch.sum_per_sequence((batch.columns[ADVANTAGES] != 0).astype(np.float32))
    return {
        "training/tokens_with_gradient": int(per_sequence.sum()),
        "training/groups_with_gradient": len(np.unique(batch.groups[per_sequence > 0])),
    }


def distillation_metrics(metrics: Metrics) -> Metrics:
    """The actor's, under a section of their own too."""
    return {
        name.removeprefix("actor/"): each for name, each in metrics.items() if name.startswith("actor/distillation/")
    }


def supervised_metrics(metrics: Metrics, batch: TokenBatch) -> Metrics:
    """The actor's, under the names of verl's SFT trainer too."""
    names = [name for name in ("loss", "grad_norm", "lr") if f"actor/{name}" in metrics]
    return {"train/global_tokens": len(batch.tokens), **{f"train/{name}": metrics[f"actor/{name}"] for name in names}}


def no_gradient_share(metrics: Metrics) -> Metrics:
    """`metrics` are the whole step's, since the source counts the tokens of the groups that it dropped too."""
    generated = metrics.get("training/generated_tokens")
    if not generated:
        return {}
    return {"training/no_gradient_token_ratio": 1 - metrics["training/tokens_with_gradient"] / generated}


def balance_metrics(batch: TokenBatch, ran: Bools, epochs: int, results: Sequence[PassResult]) -> Metrics:
    """Tokens per rank: of the sequences dealt out in order and unshared, and (balanced) as one epoch ran them."""
    if not ran.any() or not results:  # A bypass may reject every action of every update.
        return {}
    balanced = np.sum([result.tokens_per_rank for result in results], axis=0) / epochs
    plain = np.array([part.sum() for part in np.array_split(np.diff(batch.offsets)[ran], len(balanced))])
    metrics = {"min": plain.min(), "max": plain.max(), "minmax_diff": np.ptp(plain), "mean": plain.mean()}
    metrics |= {"balanced_min": balanced.min(), "balanced_max": balanced.max()}
    return {f"global_seqlen/{name}": value for name, value in metrics.items()}
