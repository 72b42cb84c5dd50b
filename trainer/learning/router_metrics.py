"""How evenly the routers of a mixture of experts spread the tokens."""

import numpy as np

from trainer.step_log import Metrics
from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.routes import ROUTES


def load_metrics(loads: Ints, chosen: int) -> Metrics:
    """`loads` is [layers, experts]. As in verl, an expert's violation is its load over the mean load, minus 1."""
    layers = np.flatnonzero(loads.any(axis=1))
    if not len(layers):
        return {}
    experts = loads.shape[1]
    shares = loads[layers] / loads[layers].sum(axis=1, keepdims=True)
    violations = experts * shares - 1
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1)
    by_name = {
        "max_vio": violations.max(axis=1),
        "min_vio": violations.min(axis=1),
        "avg_vio": np.abs(violations).mean(axis=1),
        # From 0 for an even load to 1 if every token goes to the same experts, whatever their number.
        "concentration": (np.log(experts) - entropy) / (np.log(experts / chosen) or np.inf),
    }
    metrics: Metrics = {}
    for name, values in by_name.items():
        metrics |= {f"{name}/max": values.max(), f"{name}/avg": values.mean()}
        metrics |= {f"{name}/layer_{layer}": value for layer, value in zip(layers, values, strict=True)}
    return metrics


def replay_metrics(batch: TokenBatch, expert_layers: list[int]) -> Metrics:
    """An agent may train on tokens whose routes the engine never saw."""
    is_known = batch.columns[ROUTES][:, expert_layers, 0][batch.input_tokens()] >= 0
    return {"actor/moe/replayed_ratio": is_known.mean()} if len(is_known) else {}
