"""One role's optimizer steps within a training step."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from configs.schema import UpdateConfig
from trainer.learning.router_metrics import load_metrics
from trainer.step_log import Metrics, StepLog
from workers.roles.handles import PassResult, TrainedRole
from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch

logger = logging.getLogger("lockstep")


def mini_batches(batch: TokenBatch, groups: int, config: UpdateConfig, step: int) -> list[Ints]:
    """The sequences of each optimizer step, over all epochs. Groups stay whole, and the layout plays no part."""
    size = config.ppo_mini_batch_size
    result: list[Ints] = []
    for epoch in range(config.ppo_epochs):
        order = np.arange(groups)
        if config.shuffle:
            np.random.default_rng([config.data_loader_seed, step, epoch]).shuffle(order)
        for start in range(0, groups, size):
            is_member = np.isin(batch.groups, order[start : start + size])
            result.append(np.flatnonzero(is_member))
    return result


def optimize(
    role: TrainedRole, updates: Sequence[Ints], update: Callable[[Ints], PassResult | None], rate: float, log: StepLog
) -> list[PassResult]:
    """Runs `update` on each mini-batch's sequences. It gives None for one without an action."""
    name = role.spec.name
    results = []
    for sequences in updates:
        if result := update(sequences):
            results.append(result.summary())
    role.rest()
    applied = [result.metrics for result in results if math.isfinite(result.metrics["grad_norm"])]
    if len(applied) < len(updates):
        logger.warning(
            f"Step {log.step}: skipped {len(updates) - len(applied)} of the {name}'s {len(updates)} updates: "
            f"{len(results) - len(applied)} had a non-finite gradient, {len(updates) - len(results)} no tokens."
        )
    log.add({**means(applied), "lr": rate, "skipped_updates": len(updates) - len(applied)}, prefix=f"{name}/")
    log.add(_extremes(results), prefix=f"{name}/")
    log.add(role.peak_memory(), prefix=f"{name}/perf/")
    loads = [result.loads for result in results if result.loads is not None]
    if loads and role.expert_sizes:
        log.add(load_metrics(np.sum(loads, axis=0), role.expert_sizes.chosen), prefix=f"{name}/moe/")
    return results


def _extremes(results: Sequence[PassResult]) -> Metrics:
    metrics: Metrics = {}
    for name in sorted({name for result in results for name in result.ranges}):
        values = [value for result in results for value in result.ranges.get(name, ())]
        metrics |= {f"{name}_min": min(values), f"{name}_max": max(values)}
    return metrics


def means(records: Iterable[Metrics]) -> Metrics:
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: float(np.mean(series)) for name, series in values.items()}
