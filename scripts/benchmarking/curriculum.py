"""Uniform drawing, DAPO's refill and the curriculum on one recipe, each until it reaches one validation score."""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from configs.checks import check_config
from configs.compose import load_config
from configs.user_code import UserCode
from scripts.benchmarking.running import as_overrides
from scripts.benchmarking.workloads import Bench
from trainer.fit import Trainer
from trainer.prepare import prepare_if_missing
from trainer.run.launch import launch
from trainer.run.stopping import Stop
from workers.cluster.lodging import Lodging

SEEDS = (1, 2, 3)
TARGET = 0.7
MAX_TOKENS = 100_000  # A run that has generated so many is given up.

_RECIPE = "recipes/tables_curriculum"
_ACCURACY = "val-core/tables/acc/mean@1"
_UNIFORM = "Uniform"
# A step of the refill generates several batches, so it is validated after each.
_WAYS: dict[str, dict[str, Any]] = {
    _UNIFORM: {"algorithm.curriculum.enable": False},
    "DAPO's refill": {
        "algorithm.curriculum.enable": False,
        "algorithm.filter_groups.enable": True,
        "trainer.test_freq": 1,
    },
    "Curriculum": {},
}


@dataclass
class Spent:
    """By one run, in training. Validation's tokens do not count."""

    steps: int = 0
    tokens: float = 0
    groups_with_gradient: float = 0
    accuracy: float = 0

    @property
    def has_arrived(self) -> bool:
        return self.accuracy >= TARGET

    @property
    def tokens_per_group(self) -> float:
        return self.tokens / max(self.groups_with_gradient, 1)


def compare(bench: Bench) -> None:
    os.environ["RAY_ADDRESS"] = "local"
    runs: dict[str, list[Spent]] = {name: [] for name in _WAYS}
    with contextlib.chdir(bench.folder), contextlib.closing(Lodging(keeps_warm=True)) as lodging:
        for seed in SEEDS:
            for name, settings in _WAYS.items():
                spent = _run(bench, {**settings, "trainer.seed": seed}, lodging)
                runs[name].append(spent)
                print(f"{name}, seed {seed}: {spent}", flush=True)
    _print_table(runs)


def _run(bench: Bench, settings: Mapping[str, Any], lodging: Lodging) -> Spent:
    common = {
        "trainer.default_local_dir": tempfile.mkdtemp(prefix="curriculum-", dir=bench.folder),
        "trainer.device": "cpu",
        "trainer.precision": "fp32",
        "trainer.logger": "[]",
        "trainer.save_freq": -1,
        "trainer.test_freq": 4,
        "trainer.total_training_steps": None,
    }
    config = load_config(as_overrides({**common, **settings}), config_name=_RECIPE)
    check_config(config)
    prepare_if_missing(config.data, is_dry_run=False)
    spent = Spent()
    launch(config, UserCode.given(), Stop(), lodging=lodging, drive=lambda trainer: _fit_to_target(trainer, spent))
    return spent


def _fit_to_target(trainer: Trainer, spent: Spent) -> None:
    """`Trainer.fit`, with an early end."""
    schedule = trainer.schedule
    trainer.source.follow_actor(schedule.first_step)
    trainer.conclude(schedule.first_log(), schedule.validates_first)
    for step in schedule.steps:
        log = trainer.train(step)
        trainer.conclude(log, schedule.validates(step))
        spent.steps = step
        spent.tokens += log.metrics["training/generated_tokens"]
        spent.groups_with_gradient += log.metrics["training/groups_with_gradient"]
        spent.accuracy = log.metrics.get(_ACCURACY, spent.accuracy)
        if spent.has_arrived or spent.tokens >= MAX_TOKENS:
            return


def _print_table(runs: Mapping[str, Sequence[Spent]]) -> None:
    print(f"\n| Mean of the seeds (range) | {' | '.join(runs)} |\n|---|{'---|' * len(runs)}")
    for label, figure in [
        ("Generated tokens per group with a gradient", "tokens_per_group"),
        (f"Generated tokens to {TARGET:.0%} validation accuracy", "tokens"),
        ("Steps to it", "steps"),
    ]:
        baseline = fmean(getattr(run, figure) for run in runs[_UNIFORM])
        cells = [_cell([getattr(run, figure) for run in own], baseline) for own in runs.values()]
        print(f"| {label} | {' | '.join(cells)} |")
    arrivals = [f"{sum(run.has_arrived for run in own)} of {len(own)}" for own in runs.values()]
    print(f"| Runs that reached it; the others count as far as they ran | {' | '.join(arrivals)} |")


def _cell(values: Sequence[float], baseline: float) -> str:
    return f"{fmean(values):,.0f} ({min(values):,.0f}-{max(values):,.0f}), {fmean(values) / baseline:.2f} of uniform"
