"""One role's optimizer steps within a training step."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from configs.schema import UpdateConfig
from configs.schema.models import AggregationMode
from trainer.step_log import Metrics, StepLog
from workers.arrays import Floats, Ints
from workers.batch import TokenBatch
from workers.training.losses import row_weights
from workers.training.roles import PassResult, TrainedRole

logger = logging.getLogger("lockstep")


def mini_batches(batch: TokenBatch, groups: int, config: UpdateConfig, step: int) -> list[Ints]:
    """The rows of each optimizer step, over all epochs. Groups stay whole, and the layout plays no part."""
    size = config.ppo_mini_batch_size
    result: list[Ints] = []
    for epoch in range(config.ppo_epochs):
        order = np.arange(groups)
        if config.shuffle:
            np.random.default_rng([config.data_loader_seed, step, epoch]).shuffle(order)
        result += [np.flatnonzero(np.isin(batch.groups, order[at : at + size])) for at in range(0, groups, size)]
    return result


def action_weights(mini_batch: TokenBatch, config: UpdateConfig, mode: AggregationMode | None = None) -> Floats:
    return np.repeat(row_weights(mini_batch.action_counts, config, mode), mini_batch.action_counts)


def optimize(
    role: TrainedRole, updates: Sequence[Ints], update: Callable[[Ints], PassResult | None], rate: float, log: StepLog
) -> list[PassResult]:
    """Runs `update` on each mini-batch's rows. It gives None for one without an action."""
    name = role.shards.name
    results = [result.summary() for rows in updates if (result := update(rows))]
    role.rest()
    applied = [result.metrics for result in results if math.isfinite(result.metrics["grad_norm"])]
    if len(applied) < len(updates):
        logger.warning(
            f"Step {log.step}: skipped {len(updates) - len(applied)} of the {name}'s {len(updates)} updates: "
            f"{len(results) - len(applied)} had a non-finite gradient, {len(updates) - len(results)} no tokens."
        )
    log.add({**means(applied), "lr": rate, "skipped_updates": len(updates) - len(applied)}, prefix=f"{name}/")
    log.add(role.peak_memory(), prefix=f"{name}/perf/")
    return results


def means(records: Iterable[Metrics]) -> Metrics:
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: float(np.mean(series)) for name, series in values.items()}
